"""mitmproxy's ways to open a file, which know only its own formats: `-r`, the console's `L` and File > Open."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, BinaryIO

from mitmproxy import ctx
from mitmproxy.flow import Flow


def read_first_with(reader: Callable[[str], Iterable[Flow] | None]) -> None:
    """Offer the paths of `-r` and `view.flows.load` to `reader` first. It returns None to leave one to mitmproxy."""
    addon, view = _addon(), ctx.master.addons.get("view")

    async def read(path: str) -> int:
        if (flows := reader(path)) is None:
            return int(await type(addon).load_flows_from_path(addon, path))
        count = 0
        await asyncio.sleep(0)  # the other addons' `running` hooks come first
        for flow in flows:
            if not addon.filter or addon.filter(flow):
                await ctx.master.load_flow(flow)
                count += 1
            await asyncio.sleep(0)
        return count

    def load(path: str) -> None:
        if (flows := reader(path)) is None:
            view.load_file(path)
        else:
            view.add(flows)

    if addon:
        addon.load_flows_from_path = read
    if view is not None:
        ctx.master.commands.commands["view.flows.load"].func = load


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


def upload_first_with(reader: Callable[[bytes], Awaitable[bool]]) -> None:
    """Offer the file of mitmweb's File > Open to `reader` first. It returns False to leave it to mitmproxy."""
    if app := sys.modules.get("mitmproxy.tools.web.app"):
        stock = inspect.unwrap(app.DumpFlows.post)

        async def post(handler: Any) -> None:
            if not await reader(handler.filecontents):
                await stock(handler)

        vars(post)["__wrapped__"] = stock  # a reload finds mitmweb's own again
        app.DumpFlows.post = app.DumpFlows._require_auth(post)


def _addon() -> Any:
    return ctx.master.addons.get("readfile") or ctx.master.addons.get("readfilestdin")
