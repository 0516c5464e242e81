"""Open mitmproxy's flow files, those of `-w` and of `save.file`, as every other output is opened.

A bare mitmproxy empties its `-w` file before it loads any script. Run as `python -m THIS_MODULE mitmdump ARGUMENTS`, it
leaves that file alone until the proxy has started.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path

import attrs
from mitmproxy import ctx, flow, io, log
from mitmproxy.addonmanager import Loader
from mitmproxy.addons.save import Save, _path
from mitmproxy.exceptions import CommandError, OptionsError

from mitmcodex.captures import saving
from mitmcodex.mitm.internals import builtin
from mitmcodex.protocol.text import counted, printable

logger = logging.getLogger(__name__)


@attrs.define(eq=False)
class SavedFlows:
    _files_in_use: Callable[[], dict[str, Path]]
    name: str = "codex-saved-flows"
    _has_started: bool = False

    def load(self, loader: Loader) -> None:
        save = ctx.master.addons.get("save")
        save.maybe_rotate_to_new_file = lambda: self._open_stream(save)
        ctx.master.commands.commands["save.file"].func = self._save_file

    def running(self) -> None:
        if self._has_started:
            return
        save = ctx.master.addons.get("save")
        try:
            if postponed := vars(Save).get("postponed_configure"):
                Save.configure = postponed  # type: ignore[method-assign]
                if not builtin.has_startup_errors():
                    save.configure({"save_stream_file", "save_stream_filter"})
            elif save.stream:  # mitmproxy has opened it by itself, and has written nothing yet
                save.current_path = None
                self._open_stream(save)
        except (OSError, OptionsError) as error:
            save.done()
            logger.error(printable(f"mitmcodex: -w cannot write {ctx.options.save_stream_file}: {error}."))
        self._has_started = True

    def _open_stream(self, save: Save) -> None:
        """mitmweb applies every keystroke, so a name that is set there empties no file."""
        spec = ctx.options.save_stream_file
        name = datetime.today().strftime(_path(spec))
        if name == save.current_path:
            return
        others = [path for option, path in self._files_in_use().items() if option != "-w"]
        append = spec.startswith("+") or (self._has_started and builtin.is_mitmweb())
        file = saving.streaming(Path(name), saving.FLOWS, others, append=append)
        if save.stream:
            save.stream.fo.close()
        save.stream, save.current_path = io.FilteredFlowWriter(file, save.filt), name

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


if __name__ == "__main__":
    from mitmproxy.tools import main

    Save.postponed_configure = Save.configure  # type: ignore[attr-defined]
    Save.configure = lambda self, updated: None  # type: ignore[method-assign]
    del sys.argv[0]
    sys.exit(getattr(main, sys.argv[0])())
