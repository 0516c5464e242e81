"""The accepted result of replaying a capture. This is a stored format, meant to be read in a review.

Each turn names an earlier one and holds only what it changes, so the file grows with the conversation.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from mitmcodex.captures.record import CaptureError
from mitmcodex.conversation.sameness import shared_start
from mitmcodex.conversation.turn import Outcome, Verdict
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import decode_saved, printable
from mitmcodex.replay.comparing import Result

VERSION = 1
_KEY = "mitmcodex_baseline"
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    outcome: Outcome
    verdicts: list[Verdict] = []
    follows: _Count = 0
    """The place of the entry that it builds on, counted from 1."""
    headers: dict[str, str] = {}
    dropped_headers: list[str] = []
    fields: dict[str, Any] = {}
    dropped_fields: list[str] = []
    kept_items: _Count = 0
    items: list[Any] = []
    opaque: str | None = None


@attrs.define
class Baseline:
    _entries: list[_Entry] = attrs.field(factory=list)
    is_steady: bool = True
    """False for one that an earlier release wrote, with its capture's own ids."""
    _latest: dict[str, tuple[int, Request]] = attrs.field(factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Baseline":
        """Read a baseline from its file. Raises `CaptureError`."""
        advice = "Restore it, or write it anew with --update"
        try:
            document = jsontext.as_object(jsontext.loads(decode_saved(path.read_bytes()).encode()))
            if isinstance(version := document.get(_KEY), int) and version > VERSION:
                advice = "Upgrade mitmcodex"
                raise ValueError(f"it was written by a newer mitmcodex (format {version})")
            if version != VERSION:
                raise ValueError("it is not a mitmcodex baseline")
            entries = msgspec.convert(document.get("turns"), list[_Entry])
            if any(entry.follows > earlier for earlier, entry in enumerate(entries)):
                raise ValueError("a turn follows one that is not before it")
        except (OSError, ValueError, msgspec.ValidationError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise CaptureError(printable(f"Cannot read the baseline {path}: {reason}. {advice}.")) from None
        return cls(entries, document.get("steady") is True)

    def __len__(self) -> int:
        return len(self._entries)

    def results(self) -> Iterator[Result]:
        requests = [Request()]
        for entry in self._entries:
            earlier = requests[entry.follows]
            fields = {name: jsontext.dumps(value) for name, value in entry.fields.items()}
            request = Request(
                headers=_without(earlier.headers, entry.dropped_headers) | entry.headers,
                fields=_without(earlier.fields, entry.dropped_fields) | fields,
                items=earlier.items[: entry.kept_items] + tuple(Item(jsontext.dumps(item)) for item in entry.items),
                opaque=None if entry.opaque is None else entry.opaque.encode("latin-1", "replace"),
            )
            requests.append(request)
            yield Result(request, entry.outcome, tuple(entry.verdicts))

    def add(self, name: str, thread: str, result: Result) -> None:
        request = result.request
        follows, earlier = self._latest.get(thread, (0, Request()))
        kept = shared_start([item.raw for item in earlier.items], [item.raw for item in request.items])
        entry = _Entry(
            name=name,
            outcome=result.outcome,
            verdicts=list(result.verdicts),
            follows=follows,
            headers=_new_in(request.headers, earlier.headers),
            dropped_headers=sorted(earlier.headers.keys() - request.headers.keys()),
            fields={key: jsontext.loads(value) for key, value in _new_in(request.fields, earlier.fields).items()},
            dropped_fields=sorted(earlier.fields.keys() - request.fields.keys()),
            kept_items=kept,
            items=[jsontext.loads(item.raw) for item in request.items[kept:]],
            opaque=None if request.opaque is None else request.opaque.decode("latin-1"),
        )
        self._entries.append(entry)
        self._latest[thread] = len(self._entries), attrs.evolve(request)  # the copy leaves the joined body behind

    def dump(self) -> bytes:
        document = {_KEY: VERSION, "steady": True, "turns": msgspec.to_builtins(self._entries)}
        return json.dumps(document, indent=1, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _without[T](values: Mapping[str, T], names: list[str]) -> dict[str, T]:
    return {name: value for name, value in values.items() if name not in names}


def _new_in[T](values: Mapping[str, T], earlier: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in values.items() if earlier.get(name) != value}
