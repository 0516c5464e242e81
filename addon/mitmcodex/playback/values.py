"""Find the values that a tool printed anew, such as a commit, a temporary path or a port, and swap them in a text.

Two outputs are aligned line by line, with such values masked. A pair is taken only if both words are plain, of one
kind, and too odd to be in a call by chance. A plain word has no character that a shell, JavaScript, JSON or a patch
reads as syntax.
"""

import difflib
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from mitmcodex.secrets.fakes import FAKE_MARK
from mitmcodex.secrets.restoring import originals

WORD = re.compile(r"([\w./-]*\w)")
_PLAIN = re.compile(r"(?!.*\.\.|.*//)[A-Za-z0-9_/][A-Za-z0-9_./-]{0,1000}").fullmatch
_PLAIN_SECRET = re.compile(r"\w[\w.+@%=/:,-]*", re.ASCII).fullmatch
_HASH = re.compile(r"[0-9a-f]{7,}").fullmatch
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TEMPORARY = re.compile(r"(?:^|/)(?:tmp|temp|Temp|folders)/[^/]|(?:^|/)\.?tmp[\w.-]{6}").search
_WORDLIKE = re.compile(r"(?:[A-Z]?[a-z]{2,})+\d{0,2}|[A-Z]+\d{0,2}").fullmatch
_BEFORE_NUMBER = re.compile(r"(?:[\w\]]:|\b(?:port|pid|id|process|job)\W{1,4}|_(?:port|pid|id)\W{1,4})$", re.I).search
_SETTING = re.compile(r"""(?:_ms|_tokens|session_id|cell_id)\\?["']?\s*:\s*"?$""").search
_JOINTS = re.compile(r"([./_-])")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LINE_END = re.compile(r"\r?\n|\\{1,4}n")
"""Also one in the JSON that a tool returns."""
_IN_FAKES = f"{string.ascii_letters}{string.digits}_.+@-"
_MAX_LINES, _SHORT_HASHES = 2000, range(7, 17)


def may_vary(word: str) -> bool:
    """Whether a word looks like a value that differs from run to run."""
    if word.startswith("/") or _HASH(word) or _TEMPORARY(word) or any(map(str.isdigit, word)):
        return True
    return any(map(_is_odd, _JOINTS.split(word)))


@lru_cache(maxsize=2048)  # every turn repeats the outputs before it
def changed_values(recorded: str, live: str) -> frozenset[tuple[str, str]]:
    """Pair each value in a recorded output with the one that the live output has in its place."""
    old_lines, new_lines = (_LINE_END.split(_COLOUR.sub("", text).rstrip())[:_MAX_LINES] for text in (recorded, live))
    pairs = set[tuple[str, str]]()
    for old, new in _aligned([WORD.split(line) for line in old_lines], [WORD.split(line) for line in new_lines]):
        for place in range(1, len(old), 2):
            if old[place] != new[place] and _PLAIN(new[place].removeprefix("./").removeprefix(".")):
                is_named = len(old) == 3 or bool(_BEFORE_NUMBER("".join(old[max(0, place - 3) : place])))
                pairs.update(_pairs_in(old[place], new[place], is_named))
    if len(old_ids := _UUID.findall(recorded)) == len(new_ids := _UUID.findall(live)):
        known = {word for pair in pairs for word in pair} | (set(old_ids) & set(new_ids))
        pairs.update(pair for pair in zip(old_ids, new_ids, strict=True) if known.isdisjoint(pair))
    return frozenset((old, new) for old, new in pairs if old != new and _PLAIN(old) and _PLAIN(new))


@lru_cache(maxsize=2048)
def changed_fakes(recorded: str, live: str) -> Mapping[str, str]:
    """Map each fake in a scrubbed output to what the live output has in its place."""
    if (found := originals([recorded], [live])) is None:
        found, live_lines = {}, live.splitlines()[:_MAX_LINES]
        for line in [line for line in recorded.splitlines() if FAKE_MARK in line.lower()][:200]:
            start = line[: line.lower().index(FAKE_MARK)].rstrip(_IN_FAKES)
            alike = [other for other in live_lines if other.startswith(start)][:20]
            fitting = [each for other in alike if (each := originals([line], [other]))]
            found |= fitting[0] if fitting and fitting.count(fitting[0]) == len(fitting) else {}
    return found


def is_plain_secret(text: str) -> bool:
    """Whether what a fake stood for may go into a command. An email or a token has more signs than a value."""
    return bool(_PLAIN_SECRET(text))


def swapped(text: str, swaps: Mapping[str, str]) -> str:
    """Replace each value that stands as a word of its own, and is not one of a call's settings."""
    if not (present := sorted((value for value in swaps if value in text), key=len, reverse=True)):
        return text

    def swap(found: re.Match[str]) -> str:
        return found[0] if _SETTING(text[max(0, found.start() - 20) : found.start()]) else swaps[found[0]]

    words = "|".join(map(re.escape, present))
    return re.sub(rf"(?:(?<![^\W_])(?<!\d\.)|(?<=\\[nrt]))(?:{words})(?![^\W_])", swap, text)


def has_word(text: str, value: str) -> bool:
    return value in text and swapped(text, {value: ""}) != text


def _aligned(old: Sequence[list[str]], new: Sequence[list[str]]) -> Iterator[tuple[list[str], list[str]]]:
    """Pair the lines that say the same about other values. A line is split into what is between words, and words."""
    old_shapes, new_shapes = list(map(_shape, old)), list(map(_shape, new))
    steps = difflib.SequenceMatcher(None, old_shapes, new_shapes).get_opcodes()
    old_doubts, new_doubts = set[int](), set[int]()
    for place, (kind, old_from, old_to, new_from, new_to) in enumerate(steps):
        is_inside = 0 < place < len(steps) - 1
        if kind == "delete":
            old_doubts.update(_interchangeable(old_shapes, old_from, old_to, is_inside))
        elif kind == "insert":
            new_doubts.update(_interchangeable(new_shapes, new_from, new_to, is_inside))
    for kind, old_from, old_to, new_from, new_to in steps:
        if old_to - old_from == new_to - new_from:
            for one, other in zip(range(old_from, old_to), range(new_from, new_to), strict=True):
                is_alike = kind == "equal" or _differ_in_one_word(old_shapes[one], new_shapes[other])
                if is_alike and one not in old_doubts and other not in new_doubts:
                    yield old[one], new[other]


def _shape(line: list[str]) -> tuple[str, ...]:
    masked = ("#" if place % 2 and may_vary(piece) else piece for place, piece in enumerate(line))
    return tuple(" ".join(piece.split()) for piece in masked)


def _interchangeable(shapes: Sequence[tuple[str, ...]], start: int, end: int, is_inside: bool) -> list[int]:
    """Return the lines around an inserted run that might as well be the inserted ones."""
    before = after = 0
    while before < start and shapes[start - before - 1] == shapes[end - before - 1]:
        before += 1
    while end + after < len(shapes) and shapes[start + after] == shapes[end + after]:
        after += 1
    if not is_inside and before + after < len(shapes) - (end - start):  # any other choice would split the rest
        return []
    return [*range(start - before, start), *range(end, end + after)]


def _differ_in_one_word(old: tuple[str, ...], new: tuple[str, ...]) -> bool:
    """Whether two lines are alike but for a name, such as that of a branch."""
    if old[::2] != new[::2]:
        return False
    words = [(one, other) for one, other in zip(old[1::2], new[1::2], strict=True) if (one, other) != ("#", "#")]
    is_framed = any(old[::2]) or len(words) > 3
    return is_framed and len(words) > 1 and sum(one != other for one, other in words) == 1


def _pairs_in(old: str, new: str, is_named: bool) -> Iterator[tuple[str, str]]:
    """Yield two words if they are values of one kind, and so the pieces of them that a model may use alone."""
    if _HASH(old) and _HASH(new) and len(min(old, new, key=len)) >= 7 and not (old.isdigit() and new.isdigit()):
        yield old, new
        yield from ((old[:size], new[:size]) for size in _SHORT_HASHES if size < min(len(old), len(new)))
    elif old.isdigit() or new.isdigit():
        is_odd = len(old) >= (4 if is_named else 6) and not old.endswith("000")
        if is_odd and old.isdigit() and new.isdigit():
            yield old, new
    elif old.startswith("/") != new.startswith("/"):
        return
    elif _UUID.fullmatch(old) and _UUID.fullmatch(new):
        yield old, new
    elif _TEMPORARY(old) and _TEMPORARY(new):
        yield from _temporary_pairs(old, new)
    elif len(old_pieces := _JOINTS.split(old)) == len(new_pieces := _JOINTS.split(new)) == 1:
        if _is_odd(old) and _is_odd(new):
            yield old, new
    elif old_pieces[1::2] == new_pieces[1::2]:
        differing = [(one, other) for one, other in zip(old_pieces, new_pieces, strict=True) if one != other]
        pieces = [pair for one, other in differing for pair in _pairs_in(one, other, False)]
        is_numbered = any(any(_pairs_in(one, other, True)) for one, other in differing)  # as in BUG-4821
        if is_numbered or (old.startswith("/") and old.rpartition("/")[2] == new.rpartition("/")[2]):
            yield from ((old, new), *pieces, *zip(_UUID.findall(old), _UUID.findall(new), strict=False))
    elif old.startswith("/") and old.rpartition("/")[2] == new.rpartition("/")[2]:  # a program that lies elsewhere
        yield old, new


def _temporary_pairs(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Yield two temporary paths, their folders as far as those differ, and the names in them that are random."""
    while old != new and _TEMPORARY(old) and _TEMPORARY(new):
        (old_folder, _, old_name), (new_folder, _, new_name) = old.rpartition("/"), new.rpartition("/")
        if old_name != new_name and old_folder == new_folder and _WORDLIKE(old_name.partition(".")[0]):
            if not (may_vary(old_name) or may_vary(new_name)) and _TEMPORARY(old_folder):
                return  # another file in the same folder
        yield old, new
        if all(_TEMPORARY(name) or any(map(_is_odd, _JOINTS.split(name))) for name in (old_name, new_name)):
            yield old_name, new_name
        old, new = old_folder, new_folder


def _is_odd(piece: str) -> bool:
    """Whether a run of letters and digits is too odd to be a word or a name."""
    return len(piece) >= 6 and piece.isascii() and piece.isalnum() and not (piece.isdigit() or _WORDLIKE(piece))
