"""Open recordings, rollouts, compressed captures and the history. A plain flow file stays mitmproxy's to read."""

import asyncio
import contextlib
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs
from mitmproxy import ctx, http
from mitmproxy.addonmanager import Loader

from mitmcodex.captures import sources
from mitmcodex.captures.record import CaptureError
from mitmcodex.captures.selection import Selection
from mitmcodex.display.endings import with_endings
from mitmcodex.mitm.files import flowfile
from mitmcodex.mitm.files.export import flow_of
from mitmcodex.mitm.internals import builtin, read_file
from mitmcodex.mitm.internals.flow_format import is_framed
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import counted, size_text

_ALWAYS_LOADED = 1024 * MB


@attrs.define(eq=False)
class Opening:
    keep: Callable[[], int | None]
    name: str = "codex-opening"

    def load(self, loader: Loader) -> None:
        read_file.read_first_with(self._named)
        read_file.upload_first_with(self._open_upload)

    async def _open_upload(self, content: bytes) -> bool:
        """Replace the list with an uploaded capture's turns. One with no turn leaves the list as it is."""
        with tempfile.TemporaryDirectory(prefix="mitmcodex-") as folder:
            (path := Path(folder, "upload")).write_bytes(content)
            if _is_plain_flow_file(path):
                return False
            for count, flow in enumerate(self._flows(path)):
                if not count:
                    ctx.master.commands.call("view.clear")
                await ctx.master.load_flow(flow)
                await asyncio.sleep(0)
        return True

    def _named(self, name: str) -> Iterator[http.HTTPFlow] | None:
        """Return the flows of the capture with this name, or None for a file that is mitmproxy's to read."""
        try:
            path = flowfile.located(name)
            if isinstance(path, Selection) or not (name == "-" or path.exists()):  # the reader names what is missing
                return self._flows(path)
            return self._flows(path) if sources.format_of(path) and not _is_plain_flow_file(path) else None
        except CaptureError as error:
            say(f"mitmcodex: {error}", logging.ERROR)
            return iter(())

    def _flows(self, path: Path) -> Iterator[http.HTTPFlow]:
        """Yield a flow for each turn that can be read, and log why the rest cannot."""
        skipped, has_turns = 0 if builtin.is_mitmdump() else self._too_many(path), False
        try:
            for turn, endings in itertools.islice(with_endings(flowfile.read(path, warn=_warn)), skipped, None):
                has_turns = True
                yield flow_of(turn, endings)
        except CaptureError as error:
            say(f"mitmcodex: {error}", logging.WARNING if has_turns else logging.ERROR)

    def _too_many(self, path: Path) -> int:
        """Return how many of the oldest turns to leave out to stay within `codex_keep`.

        Each flow holds its whole history, so a recording of megabytes can make gigabytes of them.
        """
        if (keep := self.keep()) is None:
            return 0
        sizes: list[int] = []
        with contextlib.suppress(CaptureError):  # it comes again, after the turns that can be read
            sizes.extend(turn.body_size + len(turn.response_body) for turn in flowfile.read(path))
        limit = max(keep, _ALWAYS_LOADED)
        skipped = sum(total > limit for total in itertools.accumulate(reversed(sizes)))
        if skipped:
            left_out = f"leaves out the oldest {counted(skipped, 'flow')}, to stay under {size_text(limit)}"
            say(f"mitmcodex {left_out}. Raise codex_keep, or use `mitmcodex show`.", logging.WARNING)
        return skipped


def _warn(message: str) -> None:
    say(f"mitmcodex: {message}", logging.WARNING)


def _is_plain_flow_file(path: Path) -> bool:
    """Whether mitmproxy can read it by itself, and to its end."""
    with path.open("rb") as file:
        return bool(sources.is_flow_file(file.read(64))) and is_framed(file)
