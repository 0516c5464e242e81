"""mitmproxy's `-r`, which knows only its own formats."""

from collections.abc import Awaitable, Callable
from typing import Any

from mitmproxy import ctx
from mitmproxy.flow import Flow


def read_first_with(reader: Callable[[str], Awaitable[int | None]]) -> None:
    """`reader` gets the path, and returns None to leave it to mitmproxy."""
    if addon := _addon():

        async def load(path: str) -> int:
            count = await reader(path)
            return await type(addon).load_flows_from_path(addon, path) if count is None else count

        addon.load_flows_from_path = load


def is_wanted(flow: Flow) -> bool:
    """By `readfile_filter`."""
    return not _addon().filter or bool(_addon().filter(flow))


def _addon() -> Any:
    return ctx.master.addons.get("readfile") or ctx.master.addons.get("readfilestdin")
