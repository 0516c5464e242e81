"""What we ask of mitmproxy's own addons and UIs, none of which has a public interface."""

from collections.abc import Callable, Sequence
from typing import Literal, TextIO

from mitmproxy import connection, contentviews, ctx, hooks, http
from mitmproxy.flow import Flow
from mitmproxy.utils.human import parse_size as parse_size


def is_exiting() -> bool:
    """Whether mitmproxy is exiting. The `done` hook cannot tell, since it also runs on a script's reload."""
    return ctx.master.should_exit.is_set()


def has_startup_errors() -> bool:
    return bool(ctx.master.addons.get("errorcheck").logger.has_errored)


def listen_addresses() -> list[connection.Address]:
    return list(ctx.master.addons.get("proxyserver").listen_addrs())


def require_proxyauth(flow: http.HTTPFlow) -> None:
    ctx.master.addons.get("proxyauth").requestheaders(flow)


def hide_proxyauth(flow: http.HTTPFlow) -> None:
    """Take the proxyauth password off a flow. A socket's handshake vouches for its turns, which have none."""
    if login := flow.metadata.pop("proxyauth", None):
        if "upgrade" in flow.request.headers:
            ctx.master.addons.get("proxyauth").authenticated[flow.client_conn] = login
    elif flow.live and "proxy-authorization" in flow.request.headers:
        del flow.request.headers["proxy-authorization"]


def is_mitmdump() -> bool:
    return ctx.master.addons.get("dumper") is not None


def is_mitmweb() -> bool:
    return ctx.master.addons.get("webaddon") is not None


def shows_comments() -> bool:
    """Whether a list, a file or a filter gets the flows' comments."""
    return not is_mitmdump() or bool(ctx.options.save_stream_file or ctx.options.dumper_filter)


def start_replay(flows: Sequence[Flow]) -> None:
    ctx.master.addons.get("clientplayback").start_replay(flows)


def dump_only(wanted: Callable[[Flow], bool]) -> None:
    if dumper := ctx.master.addons.get("dumper"):
        dumper.match = lambda flow: wanted(flow) and type(dumper).match(dumper, flow)


def dump_output(flow: Flow) -> TextIO | None:
    """Return where mitmdump would print this flow but for `dump_only`, or None under -q, a filter or a UI."""
    dumper = ctx.master.addons.get("dumper")
    return dumper.outfp if dumper and type(dumper).match(dumper, flow) else None


def listed_flows(which: Literal["@all", "@shown"] = "@all") -> list[Flow]:
    """Return all the flows that a UI holds, or those that its filter shows."""
    view = ctx.master.addons.get("view")
    return [] if view is None else list(view.resolve(which))


def add_to_list(flow: Flow) -> None:
    """Add a flow to the UI's list, and move the console's cursor to it."""
    if (view := ctx.master.addons.get("view")) is not None:
        view.add([flow])
        if _is_console() and flow in view:
            view.focus.flow = flow


def show_change(flow: Flow) -> None:
    ctx.master.addons.trigger(hooks.UpdateHook([flow]))


def on_listed(then: Callable[[Flow], None]) -> None:
    """Call `then` whenever a UI adds or changes a flow in its list, also where it runs no hook."""
    if (view := ctx.master.addons.get("view")) is not None:
        for signal in (view.sig_view_add, view.sig_view_update):
            signal.disconnect(then)  # a reload connects it again
            signal.connect(then)


def listed_flow(flow_id: str) -> Flow | None:
    view = ctx.master.addons.get("view")
    return None if view is None else view.get_by_id(flow_id)


def console_focus() -> Flow | None:
    return ctx.master.addons.get("view").focus.flow if _is_console() else None


def console_width() -> int | None:
    return vars(ctx.master)["ui"].get_cols_rows()[0] if _is_console() else None


def set_console_heading(text: str) -> None:
    """Add a text to the heading of the console's list, or with "" take it away. A status message would not last."""
    if _is_console():
        window = vars(ctx.master)["window"]
        flow_list = window.stacks[0].windows["flowlist"]
        if flow_list.title != (title := ". ".join(filter(None, [type(flow_list).title, text]))):
            flow_list.title = title
            window.refresh()


def on_console_focus(then: Callable[[], None]) -> None:
    if _is_console():
        ctx.master.addons.get("view").focus.sig_change.connect(then)


def edit_in_console(text: str) -> str:
    return str(ctx.master.spawn_editor(text))  # type: ignore[attr-defined]


def bind_unless_taken(key: str, command: str, context: str, text: str) -> None:
    if _is_console() and not (keymap := vars(ctx.master)["keymap"]).get(context, key):
        keymap.add(key, command, [context], text)


def redraw(view: contentviews.Contentview) -> None:
    contentviews.registry.on_change.send(view)


def _is_console() -> bool:
    return ctx.master.addons.get("consoleaddon") is not None
