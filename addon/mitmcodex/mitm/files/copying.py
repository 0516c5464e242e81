"""Copy a capture into another format, or scrubbed. mitmproxy is imported only when a flow file is involved."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import attrs

from mitmcodex.captures import scrubbing, sources
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.captures.recording.writer import RecordingWriter, TooLarge
from mitmcodex.display.endings import with_endings
from mitmcodex.playback import writing
from mitmcodex.playback.cassette import Cassette
from mitmcodex.secrets.scrubber import Scrubber

type Outline = list[tuple[str, list[str]]]
"""Each turn's outcome and the types of its output items. A replay depends on them, so scrubbing must keep them."""


def outline_of(capture: Iterable[CapturedTurn] | Cassette) -> Outline:
    if isinstance(capture, Cassette):
        return [(step.meta.outcome, [item.type for item in step.output]) for step in capture.turns]
    turns = (turn for turn in capture if turn.meta.kind == "turn")
    return [(turn.meta.outcome, [item.type for item in turn.reply.items]) for turn in turns]


def write(turns: Iterable[CapturedTurn], file: BinaryIO, *, as_recording: bool) -> Counter[str]:
    """Write a recording or a flow file, and count the records of each kind. Raises `CaptureError`."""
    written: Counter[str] = Counter()
    writer = RecordingWriter()
    for turn, endings in with_endings(turns):
        written[turn.meta.kind] += 1
        if not as_recording:
            from mitmcodex.mitm.files.export import write_flow

            write_flow(file, turn, endings)
            continue
        try:
            file.write(writer.encode(turn))
        except TooLarge as error:
            raise CaptureError(f"Nothing was written: {error}. Keep this capture as a flow file.") from None
    return written


@attrs.frozen
class ScrubbedCopy:
    source: Path
    read: Callable[[Path], Iterator[CapturedTurn]]
    scrubber: Scrubber
    cassette: Cassette | None
    """The source as a cassette, if the copy is to be one. Else the copy is a flow file."""

    def write(self, file: BinaryIO, outline: Outline) -> scrubbing.ScrubCounts:
        """Write the copy and read it back. Raises `CaptureError` if it no longer has the source's `outline`."""
        counts = self._copy(file)
        file.flush()
        if (draft := Path(file.name)).is_file() and not counts.emptied and self._outline_of(draft) != outline:
            raise CaptureError(
                "Nothing was written: the copy would no longer replay, because a replaced text is also part of "
                "the protocol. Give --secret and --replace longer texts, such as a whole path."
            )
        return counts

    def _copy(self, target: BinaryIO) -> scrubbing.ScrubCounts:
        if sources.format_of(self.source) == "flows":
            from mitmcodex.mitm.files import flowfile
            from mitmcodex.mitm.files import scrubbing as flows

            with tempfile.TemporaryDirectory(prefix="mitmcodex-") as folder:
                with (sound := Path(folder, self.source.name)).open("wb") as file:
                    flowfile.copy_sound_flows(self.source, file)
                if not self.cassette:
                    return flows.scrub(sound, target, self.scrubber)
                flows.study(sound, self.scrubber)
        scrubbing.study(self._readable_turns(), self.scrubber)
        if self.cassette:
            target.writelines(writing.written(self.cassette, self.scrubber))
            return scrubbing.ScrubCounts()
        written = write(scrubbing.scrubbed(self._readable_turns(), self.scrubber), target, as_recording=False)
        return scrubbing.ScrubCounts(written.total())

    def _readable_turns(self) -> Iterator[CapturedTurn]:
        with contextlib.suppress(CaptureError):  # the caller met any damage when it made the outline
            yield from self.read(self.source)

    def _outline_of(self, path: Path) -> Outline | None:
        with contextlib.suppress(CaptureError):
            return outline_of(self.read(path))
        return None
