"""Remember where guards took text out of a thread, so that whatever reads Codex's rollout leaves it out too.

A thread has a file of its own. Each line of it holds the digest of a line of text, salted with the thread's id, and the
places of the words that were taken out of that line. It holds no text.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
from cachetools import LRUCache

from mitmcodex.accounts.home import state_folder
from mitmcodex.conversation.editing import edit_text, edit_value, texts_in
from mitmcodex.conversation.redaction import WITHHELD, changed_lines
from mitmcodex.protocol import errors, jsontext
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request

logger = logging.getLogger(__name__)

_FOLDER = "guarded-v1"
_PIECES = re.compile(r"""([\s"'=\\]+)""").split
"""Gives the words of a line at even places, and what is between them at odd ones."""
_LINE_START = re.compile(r"^[nrt]?[+-]?")
"""What clings to a line's first word in a script's string or in a patch, and not in Codex's note of that."""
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


@attrs.define(repr=False)
class GuardedText:
    """Leaves out of a thread's texts what guards once took out of them. It is false if they took nothing."""

    _places: dict[str, dict[str, set[int]]] = attrs.field(factory=dict)
    """For each thread, and each digest of a line."""
    _words: set[str] = attrs.field(factory=set)
    """Those that have been left out so far."""

    def __bool__(self) -> bool:
        return bool(self._places)

    def add_thread(self, thread: str) -> None:
        """Raises `OSError`, whose `strerror` names the notes."""
        if thread and thread not in self._places and (places := _taken_places(thread)):
            self._places[thread] = places

    def item(self, item: Item) -> Item:
        return edit_text(item, self.text) if self._places and item.type else item

    def values(self, value: Any) -> Any:
        return edit_value(value, self.text) if self._places else value

    def text(self, text: str) -> str:
        return "".join(map(self._line, text.splitlines(keepends=True)))

    def executions(self, notes: Iterable[bytes], outputs: Iterable[Item]) -> tuple[bytes, ...]:
        """Clean a rollout's notes of how commands ended, given the cleaned outputs that were sent for them.

        Guards saw no such note. So it keeps only the printed lines that the outputs have too, and loses each word
        that has been left out elsewhere.
        """
        if not self._places:
            return tuple(notes)
        seen = {line for item in outputs for text in texts_in(item) for line in text.splitlines()}

        def cleaned(text: str, key: str) -> str:
            if key in _OUTPUT_KEYS:
                return "\n".join(filter(seen.__contains__, self.text(text).splitlines()))
            if key in ("type", "status") or key.endswith("id"):
                return text
            return "".join(WITHHELD if piece in self._words else piece for piece in _PIECES(self.text(text)))

        return tuple(jsontext.dumps(jsontext.map_strings(jsontext.peek(note), cleaned)) for note in notes)

    def _line(self, line: str) -> str:
        bare = line.splitlines()[0]
        taken = {at for thread, places in self._places.items() for at in places.get(_digest(thread, bare), ())}
        if not taken:
            return line
        pieces = _PIECES(bare)
        words = {piece for place, piece in enumerate(pieces) if place in taken}
        words |= {_LINE_START.sub("", word) for word in words}
        self._words.update(sign + word for word in words if word for sign in ("", "+", "-"))
        return "".join(WITHHELD if place in taken else piece for place, piece in enumerate(pieces)) + line[len(bare) :]


def is_guarded(thread: str) -> bool:
    """Whether a guard once took text out of this thread."""
    return _path_of(thread).exists()


def without_guarded_text(request: Request, thread: str) -> Request:
    """Return the request less what guards once took out of its thread. Raises `Failure` if that cannot be read."""
    guarded = GuardedText()
    try:
        guarded.add_thread(thread)
    except OSError as error:
        raise errors.stop(f"{error.strerror}.") from None
    if not guarded:
        return request
    before = {name: jsontext.loads(value) for name, value in request.fields.items()}
    fields = {name: value for name, value in guarded.values(before).items() if value != before[name]}
    items = tuple(edit_text(item, guarded.text) for item in request.items)
    return attrs.evolve(request, items=items).with_fields(**fields) if fields or items != request.items else request


def _taken_places(thread: str) -> dict[str, set[int]]:
    path, places = _path_of(thread), dict[str, set[int]]()
    try:
        notes = path.read_text(encoding="latin-1")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        reason = f"cannot read what guards took out of this thread, in {path}: {error.strerror}"
        raise OSError(error.errno, reason) from None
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
    return state_folder() / _FOLDER / _digest(thread, "")
