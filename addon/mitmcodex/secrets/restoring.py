"""Find the fakes in a scrubbed text, and what a live run has in their places."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from mitmcodex.conversation.redaction import WITHHELD
from mitmcodex.secrets.fakes import FAKE_MARK, NUMBERED_SECRET, STANDS_FOR, lookalike
from mitmcodex.secrets.patterns import FORM_TOKENS, TOKENS

# A numbered name, or the end of a token. The plain word in a sentence stands for nothing.
_MARKED = rf"(?i:(?<![\w.+@-])(?:[\w.+@-]*{FAKE_MARK}\d|[\w.+@-]{{4,}}{FAKE_MARK})(?:[\w+@-]|\.(?=\w))*)"
_FAKE = re.compile(_MARKED)
_WITHHELD_WORDS = re.compile(r"""{0}(?P<more>(?:[\s"'=\\]+{0})+)?""".format(re.escape(WITHHELD)))
_UNUSED_NUMBER = 900_000_000
_SERIALS_TRIED = 1000
_LOOKAHEAD = 64
"""So many characters after a fake show where its original ends."""

# A fake with no mark has its secret's form, so only its place gives it away. Stored cassettes have such fakes wherever
# the patterns below match, so they must stay as they are.
_SECRET_NAME = r"(?:token|api[_-]?key|secret(?:[_-]?key)?|private[_-]?key|passw(?:or)?d)"
_ASSIGNS = r"""(?:(?:\\*["'])?\s*[:=]\s*\\*["']|=)"""
_OPAQUE = r"((?=[\w.+/~=-]*[\d-])[\w.+/~=-]{8,})(?![\w.+/~=(\[-])"
_PASSWORD = r"((?=[\w.+/~=!@#$%^*-]*\d)\w[\w.+/~=!@#$%^*-]{7,}+)(?![(\[])"
# As in YAML, an INI file or a header. Source code has names and types there, such as sha256_sum and Uint8Array.
_BARE_TO_LINE_END = (
    r"(?: ?: | = )(?!(?-i:[A-Z][a-z]+\d+[A-Z][a-z]+)\b)(?=[a-z\d+/=-]*\d)(?=[\d+/=-]*[a-z])"
    r"""([a-z\d+/=-]{8,}+)(?=[\r\n"']|\\+[rn"]|\Z)"""
)
_SECRETS = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"(?:(?:_token|api_?key|secret(?:_key)?|password){_ASSIGNS}|bearer (?=\S*\d)){_OPAQUE}",
        rf"{_SECRET_NAME}(?:{_ASSIGNS}{_PASSWORD}|{_BARE_TO_LINE_END})",
        rf"(?:authorization[\\\"': ]+basic (?=\S*[\d=])|--password (?=\S*\d)){_OPAQUE}",
        r"""://[^\s/:@"\\]*+:((?=[^\s/@"\\]*\d)[^\s/@"\\]{8,}+)@""",
    )
]
ACCOUNT_ID = re.compile(
    rf"(?:(?:account|user|installation|organization|workspace)[_-]id|safety_identifier){_ASSIGNS}{_OPAQUE}", re.ASCII
)
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def originals(recorded: Sequence[str], live: Sequence[str]) -> dict[str, str] | None:
    """Map each fake in scrubbed texts to what `live` has in its place. Return None if more than the fakes differs."""
    if len(recorded) != len(live):
        return None
    found: dict[str, str] = {}
    for old, new in zip(recorded, live, strict=True):
        if old != new:
            pairs = _paired(old, new, recorded)
            if pairs is None and "[REDACTED:" in new:  # the guard may know more forms than when it was recorded
                pairs = _paired(TOKENS.redact(old, []), new, recorded)
            if pairs is None and WITHHELD in old:
                pairs = _paired_around_withheld(old, new, recorded)
            if pairs is None:
                return None
            for fake, original in pairs:
                if found.setdefault(fake, original) != original or ("@" in fake and "@" not in original):
                    return None
    return found


def _paired(old: str, new: str, recorded: Sequence[str]) -> list[tuple[str, str]] | None:
    """Pair each fake in `old` with what `new` has in its place. Return None if anything else differs."""
    suspects = {value for text in recorded for value in _unmarked(text) if value in old and value not in new}
    unmarked = set(filter(_is_lookalike, suspects))
    literals, fakes = _split(old, unmarked)
    if not fakes or not new.startswith(literals[0]):
        return [] if old == new else None
    pairs, done = [], len(literals[0])
    for index, (fake, literal) in enumerate(zip(fakes, literals[1:], strict=True), 1):
        if number := NUMBERED_SECRET.fullmatch(fake):
            gap = STANDS_FOR[number[2]]
        else:
            gap = f".{{{len(fake)}}}" if fake in unmarked else r"[\w.+@%=-]+?"
        ending = r"\Z" * (index == len(fakes) and len(literal) <= _LOOKAHEAD)
        pattern = f"(?:{gap})(?={re.escape(literal[:_LOOKAHEAD])}{ending})"
        match = re.compile(pattern, re.DOTALL).match(new, done)
        if match is None or not new.startswith(literal, match.end()):
            return None
        pairs.append((fake, match[0]))
        done = match.end() + len(literal)
    return pairs if done == len(new) else None


def _paired_around_withheld(old: str, new: str, recorded: Sequence[str]) -> list[tuple[str, str]] | None:
    """As `_paired`, where each word that is missing from a guarded rollout stands for any."""
    gaps, numbers = set[str](), itertools.count(_UNUSED_NUMBER)

    def gap(words: re.Match[str]) -> str:
        gaps.add(fake := f"{FAKE_MARK}-{next(numbers)}-{'lines' if words['more'] else 'secret'}")
        return fake

    pairs = _paired(_WITHHELD_WORDS.sub(gap, old), new, recorded)
    return pairs and [pair for pair in pairs if pair[0] not in gaps]


def _split(text: str, unmarked: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the texts around the fakes, and the fakes. A numbered secret may stand inside a word."""
    if not unmarked and FAKE_MARK not in text.lower():
        return [text], []
    finder, parts, done = _finder(unmarked), [], 0
    for match in NUMBERED_SECRET.finditer(text):
        parts += [*finder.split(text[done : match.start()]), match[0]]
        done = match.end()
    parts += finder.split(text[done:])
    return parts[::2], parts[1::2]


@lru_cache(maxsize=8192)
def _unmarked(text: str) -> frozenset[str]:
    """Return the values that may be fakes with no room for the mark, as short or hexadecimal ones have none."""
    values = [text[start:end] for start, end, _ in FORM_TOKENS.spans(text)]
    for pattern in (*_SECRETS, ACCOUNT_ID, UUID):
        values += (match[match.lastindex or 0] for match in pattern.finditer(text))
    return frozenset(value for value in values if not (_FAKE.fullmatch(value) or NUMBERED_SECRET.search(value)))


@lru_cache(maxsize=1024)
def _is_lookalike(value: str) -> bool:
    """Whether `lookalike` made the value. A fake depends only on its form and serial, so it is its own fake."""
    return any(lookalike(value, serial) == value for serial in range(_SERIALS_TRIED))


def _finder(unmarked: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern whose one group matches a marked fake, or one of `unmarked`."""
    literals = map(re.escape, sorted(unmarked, key=len, reverse=True))
    return re.compile(f"({'|'.join([*literals, _MARKED])})")


def marked(text: str) -> str:
    """Put the same mark in the place of every fake."""
    return f"<{FAKE_MARK}>".join(_split(text, ())[0])


def restored(text: str, found: Mapping[str, str]) -> str:
    """Put what `originals` found in the place of each fake."""
    if not (present := [fake for fake in found if fake in text]):
        return text
    unmarked = [fake for fake in present if not (_FAKE.fullmatch(fake) or NUMBERED_SECRET.fullmatch(fake))]
    literals, fakes = _split(text, unmarked)
    return "".join(literal + found.get(fake, fake) for literal, fake in zip(literals, [*fakes, ""], strict=True))
