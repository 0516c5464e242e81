"""Remember where guards took text out of a thread, so that a resend or a scrub of Codex's rollout leaves it out too.

A thread has a file of its own. Each line of it holds the digest of a line of text, salted with the thread's id, and the
places of the words that were taken out of that line. It holds no text.
"""

import functools
import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs
from cachetools import LRUCache

from mitmcodex.accounts.store import default_path
from mitmcodex.conversation.editing import edit_text, edit_value, texts_in
from mitmcodex.conversation.redaction import WITHHELD, changed_lines
from mitmcodex.protocol import errors, jsontext
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request

logger = logging.getLogger(__name__)

_FOLDER = "guarded-v1"
_PIECES = re.compile(r"""([\s"'=\\]+)""").split
"""Gives the words of a line at even places, and what is between them at odd ones."""
_OUTPUT_KEYS = frozenset({"aggregated_output", "formatted_output", "stdout", "stderr"})
_NOTE = re.compile(r"^([0-9a-f]{12}) ([\d ]+)$", re.MULTILINE)


@attrs.define(eq=False)
class GuardNotes:
    _noted: LRUCache[int, bool] = attrs.field(factory=lambda: LRUCache(65536))

    def add(self, thread: str, changes: Iterable[tuple[Item, Items]]) -> None:
        fresh = {key: change for change in changes if (key := hash((thread, change))) not in self._noted}
        if not (thread and fresh):
            return
        path = _path_of(thread)
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(path, "a", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write("\n" + "".join(note for change in fresh.values() for note in _notes(thread, *change)))
        except OSError as error:
            logger.warning(f"mitmcodex cannot write {path}: {error.strerror}. Resend this thread only with its guards.")
        self._noted.update(dict.fromkeys(fresh, True))


def without_guarded_text(request: Request, thread: str) -> Request:
    """Return the request less what guards once took out of its thread. Raises `Failure` if that cannot be read."""
    if not (places := _taken_places(thread)):
        return request
    without = functools.partial(_text_without, thread, places)
    before = {name: jsontext.loads(value) for name, value in request.fields.items()}
    fields = {name: value for name, value in edit_value(before, without).items() if value != before[name]}
    items = tuple(edit_text(item, without) for item in request.items)
    return attrs.evolve(request, items=items).with_fields(**fields) if fields or items != request.items else request


def endings_without_guarded_text(
    executions: Sequence[bytes], outputs: Items, thread: str
) -> tuple[tuple[bytes, ...], Items]:
    """Return a rollout's notes of how commands ended, and the outputs sent for them, less what guards took out.

    Guards saw only the outputs, so in a thread that they have changed, a note keeps only the lines that those have too.
    Raises `Failure` as `without_guarded_text` does.
    """
    if not (places := _taken_places(thread)):
        return tuple(executions), outputs
    without = functools.partial(_text_without, thread, places)
    seen = {line for item in outputs for text in texts_in(item) for line in text.splitlines()}

    def guarded(text: str, key: str) -> str:
        return without("\n".join(filter(seen.__contains__, text.splitlines())) if key in _OUTPUT_KEYS else text)

    notes = (jsontext.dumps(jsontext.map_strings(jsontext.peek(note), guarded)) for note in executions)
    return tuple(notes), tuple(edit_text(item, without) for item in outputs)


def guarded_words(items: Iterable[Item], thread: str) -> Iterator[str]:
    """Yield each word that guards once took out of these items. Raises `Failure` if that cannot be read."""
    places = _taken_places(thread)
    for line in (line for item in items if places for text in texts_in(item) for line in text.splitlines()):
        if taken := places.get(_digest(thread, line)):
            yield from (piece for place, piece in enumerate(_PIECES(line)) if place in taken)


def _text_without(thread: str, places: dict[str, set[int]], text: str) -> str:
    def line_without(line: str) -> str:
        bare = line.splitlines()[0]
        if not (taken := places.get(_digest(thread, bare))):
            return line
        pieces = (WITHHELD if place in taken else piece for place, piece in enumerate(_PIECES(bare)))
        return "".join(pieces) + line[len(bare) :]

    return "".join(map(line_without, text.splitlines(keepends=True)))


def _taken_places(thread: str) -> dict[str, set[int]]:
    path, places = _path_of(thread), dict[str, set[int]]()
    try:
        notes = path.read_text(encoding="latin-1")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise errors.stop(f"cannot read what guards took out of this thread, in {path}: {error.strerror}.") from None
    for digest, listed in _NOTE.findall(notes):
        places.setdefault(digest, set()).update(map(int, listed.split()))
    return places


def _notes(thread: str, before: Item, after: Items) -> Iterator[str]:
    old, new = ("\n".join(text for item in side for text in texts_in(item)) for side in ((before,), after))
    words = set(_PIECES("\n".join(changed_lines(new, old))))
    for line in changed_lines(old, new):
        pieces = _PIECES(line)
        everywhere = [place for place in range(0, len(pieces), 2) if pieces[place]]
        if taken := [place for place in everywhere if pieces[place] not in words] or everywhere:
            yield f"{_digest(thread, line)} {' '.join(map(str, taken))}\n"


def _digest(thread: str, line: str) -> str:
    return hashlib.blake2b(f"{thread}\n{line}".encode(errors="surrogatepass"), digest_size=6).hexdigest()


def _path_of(thread: str) -> Path:
    return default_path().with_name(_FOLDER) / _digest(thread, "")
