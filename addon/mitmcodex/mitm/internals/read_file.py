"""mitmproxy's ways to open a file, which know only its own formats: `-r`, the console's `L` and File > Open."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, BinaryIO

from mitmproxy import ctx
from mitmproxy.flow import Flow


def read_first_with(reader: Callable[[str], Awaitable[int | None]]) -> None:
    """Offer the path of `-r` to `reader` first. It returns None to leave the file to mitmproxy."""
    if addon := _addon():

        async def load(path: str) -> int:
            count = await reader(path)
            return await type(addon).load_flows_from_path(addon, path) if count is None else count

        addon.load_flows_from_path = load


def before_filter(prepare: Callable[[Flow], None]) -> None:
    """Pass each flow that `-r` reads from a plain flow file to `prepare`, before any filter or addon sees it."""
    if addon := _addon():

        async def load(file: BinaryIO) -> int:
            wanted = addon.filter

            def is_passed(flow: Flow) -> bool:
                prepare(flow)
                return not wanted or bool(wanted(flow))

            addon.filter = is_passed
            try:
                return int(await type(addon).load_flows(addon, file))
            finally:
                addon.filter = wanted if addon.filter is is_passed else addon.filter

        addon.load_flows = load


def load_first_with(reader: Callable[[str], Iterable[Flow] | None]) -> None:
    """Offer the path of `view.flows.load` to `reader` first. It returns None to leave the file to mitmproxy."""
    if (view := ctx.master.addons.get("view")) is not None:

        def load(path: str) -> None:
            if (flows := reader(path)) is None:
                view.load_file(path)
            else:
                view.add(flows)

        ctx.master.commands.commands["view.flows.load"].func = load


def upload_first_with(reader: Callable[[bytes], Awaitable[bool]]) -> None:
    """Offer the file of mitmweb's File > Open to `reader` first. It returns False to leave it to mitmproxy."""
    if app := sys.modules.get("mitmproxy.tools.web.app"):
        stock = inspect.unwrap(app.DumpFlows.post)

        async def post(handler: Any) -> None:
            if not await reader(handler.filecontents):
                await stock(handler)

        vars(post)["__wrapped__"] = stock  # a reload finds mitmweb's own again
        app.DumpFlows.post = app.DumpFlows._require_auth(post)


def is_wanted(flow: Flow) -> bool:
    """Whether a flow passes `readfile_filter`."""
    return not _addon().filter or bool(_addon().filter(flow))


def _addon() -> Any:
    return ctx.master.addons.get("readfile") or ctx.master.addons.get("readfilestdin")
