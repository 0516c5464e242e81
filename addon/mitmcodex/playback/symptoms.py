"""Judge by its output a command whose exit code no request holds, because its script did not print it.

The text is then the only evidence. It makes a miss only if it tells of another ending: a failure is new or gone, or a
word of success is gone. Any other difference is drift.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from mitmcodex.actions.action import Action
from mitmcodex.actions.signs import COMPLAINTS, LONGEST_LINE, VERDICTS
from mitmcodex.playback.values import WORD, may_vary
from mitmcodex.protocol.text import one_line

_SIGNS = {re.compile(pattern): pattern in VERDICTS for pattern in (*VERDICTS, *COMPLAINTS)}
_GIT = r"git (?:(?:-C \S+|-c \S+|--no-pager) )*"
_VIEWERS = re.compile(
    r"(?:ls|tree|find|fd|stat|du|df|wc|cat|nl|head|tail|sed|awk|cut|sort|uniq|tr|grep|rg|echo|printf|pwd|cd|date|env"
    r"|printenv|locale|id|whoami|hostname|uname|uptime|ps|which|mktemp|sleep|true"
    rf"|{_GIT}(?:log|show|status|diff|branch|blame|grep|remote|rev-parse|ls-files))(?: |$)"
).match
_SEARCHES = re.compile(r"(?:grep|rg|which|git grep)(?: |$)").match
"""These fail if they find nothing."""
_COMPARES = re.compile(r"(?:diff|cmp|git diff .*--(?:exit-code|check)|flake8)(?: |$)").match
"""These fail if they find something."""
_QUOTES = re.compile(
    rf"(?:ls|tree|find|fd|cat|grep|rg|ps|env|printenv|{_GIT}(?:log|show|diff|blame|grep))(?: |$)"
).match
"""These show text from elsewhere, in which a word such as "error" says nothing about the command."""
_SHOWS_COMMITS = re.compile(rf"{_GIT}(?:log|show|diff|blame)(?: |$)").match
_SEARCH_HIT = re.compile(r"^(?:[^\s:]+:)?\d+:.*", re.MULTILINE)
_TOOL_ERROR = re.compile(
    r"""\A\s*(?:[\[{].{0,40}?"text":\s*")?(?:(?:[\w.]*error|[\w.]*exception|fatal)(?::| executing| calling)"""
    r"""|failed\b|Traceback \(|tool call (?:error|failed))|(?<!\\)"isError":\s*true""",
    re.IGNORECASE,
).search
_TROUBLE = re.compile(
    r"(?<![\w./-])(?<!\b0 )(?<!\bno )(?<!\bwithout )"
    r"(?:fail(?:s|ed|ing|ures?)?|errors?|exception|fatal|panicked|abort(?:ed|ing)?|crashed|killed|timed out|broken|bad"
    r"|wrong|incorrect|invalid|mismatch(?:ed)?|differs?|(?:un)?expected|missing|undefined|cannot|can't|could not"
    r"|couldn't|unable|denied|refused|rejected|conflict|no such|not (?:found|ok)|nothing (?:added )?to commit"
    r"|no changes added|no tests ran|would reformat|[✗✘✖❌])(?![\w/-]|\.\w|\W{1,2}0\b)",
    re.IGNORECASE,
)
"""In the output of a program that does something. A count of zero, as in `0 errors` or `failed=0`, is none."""
_SUCCESS = re.compile(
    r"(?<![\w./-])(?<!\b0 )(?<!\bnot )"
    r"(?:ok|pass(?:ed|ing)?|success|succeeded|good|(?<!to be )(?<!\.\.\. )done|finished|completed?|[✓✔✅])"
    r"(?![\w/-]|\.\w)",
    re.IGNORECASE,
)
"""Not `up to date`, `Nothing to be done` or a step's `... done`, which come and go with what is built or installed."""
_WARNING = re.compile(r"[Ww]arning:|\bWARN(?:ING)?\b|^npm warn|^\[notice\]").search
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def changed(
    actions: Sequence[Action], recorded: Sequence[str], live: Sequence[str], *, is_blind: bool
) -> tuple[str, str] | None:
    """Return an action whose output says that it ended otherwise, and how that shows. Its name may be ""."""
    if not is_blind:  # a tool has no exit code either
        is_tool = bool(actions) and all(action.kind == "tool" for action in actions)
        return ("", sign) if is_tool and (sign := _other_tool_errors(recorded, live)) else None
    commands = [action for action in actions if action.kind == "command" or action.is_computed]
    for printers in (commands, actions):
        if len(printers) == len(recorded) == len(live):
            found = (_judged((action,), *texts) for action, *texts in zip(printers, recorded, live, strict=True))
            names = ("" if action.is_computed else action.text for action in printers)
            return next(((name, how) for name, how in zip(names, found, strict=True) if how), None)
    return ("", how) if (how := _judged(tuple(commands), "\n".join(recorded), "\n".join(live))) else None


def new_failure(old: str, new: str) -> str:
    """Say how an output tells of a failure that the recorded one does not, or return ""."""
    counts = ((_found(sign, old), _found(sign, new)) for sign in _SIGNS)
    return next((f'it prints "{after[-1]}"' for before, after in counts if len(after) > len(before)), "")


def may_have_failed_too(old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether a recorded output suits a live command that has failed: it tells of a failure, or has the same words."""
    recorded = _COLOUR.sub("", "\n".join(old))
    return bool(new_failure("", recorded)) or _words(recorded) == _words("\n".join(new))


def _words(text: str) -> set[str]:
    """Return the words of an output, less those that look like values."""
    return set(filter(_is_fixed, set(WORD.findall(_COLOUR.sub("", text)))))


@lru_cache(maxsize=2048)  # every turn repeats the outputs before it
def _judged(actions: tuple[Action, ...], old: str, new: str) -> str:
    """Say how the output of these actions tells of another ending, or return ""."""
    old, new = _COLOUR.sub("", old), _COLOUR.sub("", new)
    if all(action.kind == "tool" and not action.is_computed for action in actions):
        return _other_tool_errors([old], [new])
    own_old, own_new = (_without_quoted(actions, text) for text in (old, new))
    if sign := new_failure(own_old, own_new) or _failure_gone(own_old, own_new):
        return sign
    said, says = _lines(old), _lines(new)
    if said and not says and _runs(_SEARCHES, actions):
        return "it finds nothing"
    if bool(said) != bool(says) and _runs(_COMPARES, actions[-1:]):
        return f'it prints "{one_line(says[-1], 120)}", where it printed nothing' if says else "it prints nothing"
    if all(map(_only_shows, actions)):
        return ""
    return _lost_success(old, new) if _runs(_QUOTES, actions) else _other_trouble(old, new) or _lost_success(old, new)


def _other_tool_errors(old: Sequence[str], new: Sequence[str]) -> str:
    before, after = ([one_line(part, 120) for part in parts if _TOOL_ERROR(part)] for parts in (old, new))
    if len(after) > len(before):
        return f'it prints "{after[-1]}"'
    return f'it no longer prints "{before[-1]}"' if len(after) < len(before) else ""


def _without_quoted(actions: Sequence[Action], text: str) -> str:
    """Leave out what viewers quote from source files and commits. A log that they show may tell of a failure."""
    if not all(map(_only_shows, actions)):
        return text
    if _runs(_SHOWS_COMMITS, actions):
        return "\n".join(line for line in text.splitlines() if line.startswith(("fatal: ", "error: ")))
    return _SEARCH_HIT.sub("", text)


def _other_trouble(old: str, new: str) -> str:
    before, after = _lines_by_word(_TROUBLE, old), _lines_by_word(_TROUBLE, new)
    if (added := [line for word, line in after.items() if word not in before]) and not _found_verdict(old):
        return f'it prints "{added[-1]}"'
    if before and not after and _lost_success(new, old):
        return f'it no longer prints "{[*before.values()][-1]}"'
    return ""


def _lost_success(old: str, new: str) -> str:
    before = [*_lines_by_word(_SUCCESS, old).values()]
    return f'it no longer prints "{before[-1]}"' if before and not _lines_by_word(_SUCCESS, new) else ""


def _runs(is_of_kind: Callable[[str], object], actions: Sequence[Action]) -> bool:
    return any(is_of_kind(" ".join(program.words)) for action in actions for program in action.programs)


def _lines(text: str) -> list[str]:
    """Return the lines that are neither empty nor warnings."""
    lines = (line[:LONGEST_LINE] for line in text.splitlines())
    return [line for line in lines if line.strip() and not _WARNING(line)]


def _lines_by_word(words: re.Pattern[str], text: str) -> dict[str, str]:
    return {word.lower(): one_line(line, 120) for line in _lines(text) for word in words.findall(line)}


def _found_verdict(text: str) -> bool:
    return any(_found(sign, text) for sign, is_verdict in _SIGNS.items() if is_verdict)


def _failure_gone(old: str, new: str) -> str:
    gone = (_found(sign, old) for sign, is_verdict in _SIGNS.items() if is_verdict and not _found(sign, new))
    return next((f'it no longer prints "{lines[-1]}"' for lines in gone if lines), "")


@lru_cache(maxsize=8192)
def _found(sign: re.Pattern[str], text: str) -> list[str]:
    return [one_line(line, 120) for line in text.splitlines() if sign.search(line[:LONGEST_LINE])]


def _only_shows(action: Action) -> bool:
    if action.kind != "command":
        return not action.is_computed
    return all(_VIEWERS(" ".join(program.words)) for program in action.programs)


def _is_fixed(word: str) -> bool:
    return not may_vary(word) and any(map(str.isalpha, word))
