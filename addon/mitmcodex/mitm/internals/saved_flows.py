"""Open mitmproxy's files, those of `-w`, `save.file`, `hardump` and `save.har`, as every other output is opened.

A bare mitmproxy empties its `-w` file before it loads any script. launcher.py prevents that with `postpone`.
"""

import json
import logging
import zlib
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import attrs
from mitmproxy import ctx, flow, flowfilter, io, log
from mitmproxy.addonmanager import Loader
from mitmproxy.addons.save import Save, _path
from mitmproxy.exceptions import CommandError, OptionsError

from mitmcodex.captures import saving
from mitmcodex.mitm.internals import builtin
from mitmcodex.protocol.text import counted, printable

logger = logging.getLogger(__name__)

_NAME = "codex-saved-flows"
_CONFIGURE = Save.configure


def postpone() -> None:
    """Leave the file of `-w` alone until every script has started. Call it before mitmproxy reads its options."""
    Save.configure = lambda self, updated: None  # type: ignore[method-assign]
    # mitmproxy runs this hook after those of the scripts, and before it reads the file of -r.
    Save.running = lambda self: open_postponed()  # type: ignore[attr-defined]


def open_postponed() -> None:
    """Open the file of `-w`, unless it is open or the start has failed. A failure is logged as an error."""
    if not builtin.has_startup_errors():
        ctx.master.addons.get(_NAME).start()


class _Writer(io.FilteredFlowWriter):
    """Keeps the file's old flows until it has a new one, so that a run which sends nothing loses nothing."""

    def __init__(self, file: BinaryIO, wanted: flowfilter.TFilter | None, *, replaces: bool) -> None:
        super().__init__(file, wanted)
        self._is_stale = replaces and Path(file.name).is_file()

    def add(self, f: flow.Flow) -> None:
        if self._is_stale and flowfilter.match(self.flt, f):
            self.fo.truncate(0)
            self._is_stale = False
        super().add(f)


@attrs.define(eq=False)
class SavedFlows:
    _files_in_use: Callable[[], dict[str, Path]]
    name: str = _NAME
    _has_started: bool = False

    def load(self, loader: Loader) -> None:
        save = ctx.master.addons.get("save")
        save.maybe_rotate_to_new_file = lambda: self._open_stream(save)
        ctx.master.commands.commands["save.file"].func = self._save_file
        ctx.master.commands.commands["save.har"].func = ctx.master.addons.get("savehar").export_har = self._save_har

    def configure(self, updated: set[str]) -> None:
        if "hardump" in updated and (name := ctx.options.hardump) not in ("", "-"):
            try:  # it is written at exit, when a refusal would cost the flows
                saving.check(Path(_path(name)), saving.HAR)
            except OSError as error:
                logger.error(printable(f"mitmcodex: hardump cannot write {name}: {error.strerror or error}."))

    def running(self) -> None:
        if Save.configure is _CONFIGURE:  # nothing was postponed
            self.start()

    def start(self) -> None:
        if self._has_started:
            return
        save = ctx.master.addons.get("save")
        try:
            if Save.configure is not _CONFIGURE:
                Save.configure = _CONFIGURE  # type: ignore[method-assign]
                save.configure({"save_stream_file", "save_stream_filter"})
            elif save.stream:  # mitmproxy has opened it by itself, and has written nothing yet
                save.current_path = None
                self._open_stream(save)
        except (OSError, OptionsError) as error:
            save.done()
            logger.error(printable(f"mitmcodex: -w cannot write {ctx.options.save_stream_file}: {error}."))
        self._has_started = True

    def _open_stream(self, save: Save) -> None:
        """Open the file of `-w`. A name that is set in mitmweb appends, since mitmweb applies every keystroke."""
        spec = ctx.options.save_stream_file
        name = datetime.today().strftime(_path(spec))
        if name == save.current_path:
            return
        others = [path for option, path in self._files_in_use().items() if option != "-w"]
        append = spec.startswith("+") or (self._has_started and builtin.is_mitmweb())
        file = saving.streaming(Path(name), saving.FLOWS, others, append=append, empties=False)
        if save.stream:
            save.stream.fo.close()
        save.stream, save.current_path = _Writer(file, save.filt, replaces=not append), name

    def _save_file(self, flows: Sequence[flow.Flow], spec: str) -> None:
        path, others = Path(_path(spec)), self._files_in_use().values()
        try:
            with (
                saving.streaming(path, saving.FLOWS, others, append=True)
                if spec.startswith("+")
                else saving.replacing(path, saving.FLOWS, others, private=True)
            ) as file:
                for each in flows:
                    io.FlowWriter(file).add(each)
        except OSError as error:
            raise CommandError(printable(f"Cannot write {path}: {error.strerror or error}.")) from None
        advice = " It is a flow file: `save.har` writes HAR." if path.suffix in (".har", ".zhar") else ""
        logger.log(log.ALERT, f"Saved {counted(len(flows), 'flow')}.{advice}")

    def _save_har(self, flows: Sequence[flow.Flow], name: str) -> None:
        har = json.dumps(ctx.master.addons.get("savehar").make_har(flows), indent=4).encode()
        try:
            with saving.replacing(Path(name), saving.HAR, self._files_in_use().values(), private=True) as file:
                file.write(zlib.compress(har, 9) if name.endswith(".zhar") else har)
        except OSError as error:
            raise CommandError(printable(f"Cannot write {name}: {error.strerror or error}.")) from None
        logger.log(log.ALERT, f"Saved {counted(len(flows), 'flow')} as HAR.")
