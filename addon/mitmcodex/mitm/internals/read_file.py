"""mitmproxy's `-r`, which knows only its own formats."""

from collections.abc import Awaitable, Callable
from typing import Any

from mitmproxy import ctx
from mitmproxy.flow import Flow


def read_first_with(reader: Callable[[str], Awaitable[int | None]]) -> None:
    """Offer the path of `-r` to `reader` first. It returns None to leave the file to mitmproxy."""
    if addon := _addon():

        async def load(path: str) -> int:
            count = await reader(path)
            return await type(addon).load_flows_from_path(addon, path) if count is None else count

        addon.load_flows_from_path = load


def is_wanted(flow: Flow) -> bool:
    """Whether a flow passes `readfile_filter`."""
    return not _addon().filter or bool(_addon().filter(flow))


def _addon() -> Any:
    return ctx.master.addons.get("readfile") or ctx.master.addons.get("readfilestdin")
