"""Judge by its output a command whose exit code no request holds, because its script did not print it.

The text is then the only evidence, so doubt is a miss. Numbers, hashes, paths and the order of lines may still differ,
and so may all the words of a program that only shows things.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from mitmcodex.actions.action import Action
from mitmcodex.playback.values import WORD, may_vary
from mitmcodex.protocol.text import one_line

_VERDICTS = (
    r"^\W*(?:FAIL(?:ED|URE)?|not ok)\b",
    r"^Traceback \(most recent call last\)",
    r"^(?![0-9a-f]{7,} )\S.*?(?<![\w.])[1-9]\d* (?:failed|failing|failures?|errors?)\b"
    r"|^\s*[1-9]\d* (?:failed|failing)\b",
)
_COMPLAINTS = (
    r"^(?:fatal|[Ee]rror|ERROR|panic)\b[:\[ ]|^[\w.]*(?:Error|Exception)\b:|^npm (?:ERR!|error)|^make\S*: \*\*\*",
    r": (?:command not found|not found|No such file or directory|Permission denied)$|Segmentation fault",
)
"""Another locale may word these otherwise, so it means nothing when one is gone."""
_SIGNS = {re.compile(pattern): pattern in _VERDICTS for pattern in (*_VERDICTS, *_COMPLAINTS)}
_VIEWERS = re.compile(
    r"(?:ls|tree|find|fd|stat|du|df|wc|cat|nl|head|tail|sed|awk|cut|sort|uniq|tr|grep|rg|echo|printf|pwd|cd|date|env"
    r"|printenv|locale|id|whoami|hostname|uname|uptime|ps|which|mktemp|sleep|true"
    r"|git (?:(?:-C \S+|-c \S+|--no-pager) )*"
    r"(?:log|show|status|diff|branch|blame|grep|remote|rev-parse|ls-files))(?: |$)"
).match
_WARNING = re.compile(r"\bwarn(?:ing)?\b:?", re.IGNORECASE).search
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_LINE = 500


def changed(
    actions: Sequence[Action], recorded: Sequence[str], live: Sequence[str], *, is_blind: bool
) -> tuple[str, str] | None:
    """Return an action whose output says that it ended otherwise, and how that shows. Its name may be ""."""
    if not is_blind:  # a tool has no exit code either, but its error comes first
        is_tool = bool(actions) and all(action.kind == "tool" for action in actions)
        old, new = ("".join(parts).lstrip().partition("\n")[0] for parts in (recorded, live))
        return ("", sign) if is_tool and (sign := _new_sign(old, new)) else None
    commands = [action for action in actions if action.kind == "command" or action.is_computed]
    for printers in (commands, actions):
        if len(printers) == len(recorded) == len(live):
            found = (_judged(*each) for each in zip(printers, recorded, live, strict=True))
            return next(((action.text, how) for action, how in zip(printers, found, strict=True) if how), None)
    old, new = "\n".join(recorded), "\n".join(live)
    if how := _judged(commands[-1], old, new):
        return "", how
    if not all(map(_only_shows, commands)) and (gone := _success_gone(old, new)):
        return "", gone
    return None


def new_failure(old: str, new: str) -> str:
    """Say how an output tells of a failure that the recorded one does not, or return ""."""
    counts = ((_found(sign, old), _found(sign, new)) for sign in _SIGNS)
    return next((f'it prints "{after[-1]}"' for before, after in counts if len(after) > len(before)), "")


def read_alike(old: Sequence[str], new: Sequence[str]) -> bool:
    return _words("\n".join(old)) == _words("\n".join(new))


def _words(text: str) -> set[str]:
    """Return the words of an output, less those that look like values."""
    return set(filter(_is_fixed, set(WORD.findall(_COLOUR.sub("", text)))))


@lru_cache(maxsize=2048)  # every turn repeats the outputs before it
def _judged(action: Action, old: str, new: str) -> str:
    old, new = _COLOUR.sub("", old), _COLOUR.sub("", new)
    if sign := _new_sign(old, new):
        return sign
    said, says = ([line for line in text.splitlines() if line.strip() and not _is_warning(line)] for text in (old, new))
    if said and not says:
        return "it prints nothing"
    if _only_shows(action):
        return ""
    if says and not said:
        return f'it prints "{one_line(says[-1], 120)}", where it printed nothing'
    last = next((line for line in reversed(said) if _words(line)), "")
    if last and not any(_words(last) <= _words(line) for line in says):
        return f'it no longer prints "{one_line(last, 120)}"'
    return ""


def _new_sign(old: str, new: str) -> str:
    return new_failure(old, new) or _failure_gone(old, new)


def _failure_gone(old: str, new: str) -> str:
    gone = (_found(sign, old) for sign, is_verdict in _SIGNS.items() if is_verdict and not _found(sign, new))
    return next((f'it no longer prints "{lines[-1]}"' for lines in gone if lines), "")


@lru_cache(maxsize=8192)
def _found(sign: re.Pattern[str], text: str) -> list[str]:
    return [one_line(line, 120) for line in text.splitlines() if sign.search(line[:_LONGEST_LINE])]


def _success_gone(old: str, new: str) -> str:
    gone = _words(old) - _words(new)
    word = min(gone & {"ok", "OK", "passed", "PASS", "passing", "success", "Success"}, default="")
    return f'it no longer prints "{word}"' if word else ""


def _only_shows(action: Action) -> bool:
    if action.kind != "command":
        return not action.is_computed
    return all(_VIEWERS(" ".join(program.words)) for program in action.programs)


def _is_warning(line: str) -> bool:
    return bool((found := _WARNING(line[:_LONGEST_LINE])) and found[0].endswith(":"))


def _is_fixed(word: str) -> bool:
    return not may_vary(word) and any(map(str.isalpha, word))
