"""The private parts of mitmproxy that this folder uses. It imports none of the code that would fail without them."""

import dis
import inspect
import pkgutil
import sys
from types import FunctionType

_PARTS = {
    "addonmanager": "traverse",
    "addonmanager:AddonManager": "chain lookup trigger",
    "addons.clientplayback:ClientPlayback": "start_replay",
    "addons.dumper:Dumper": "match outfp",
    "addons.errorcheck:ErrorCheck": "logger",
    "addons.errorcheck:ErrorCheckHandler": "has_errored",
    "addons.next_layer:NextLayer": "next_layer",
    "addons.proxyauth:ProxyAuth": "authenticated requestheaders",
    "addons.proxyserver:Proxyserver": "connections is_running listen_addrs servers",
    "addons.readfile:ReadFile": "filter load_flows load_flows_from_path",
    "addons.save": "_path",
    "addons.save:Save": "active_flows current_path filt maybe_rotate_to_new_file save_flow stream",
    "addons.savehar:SaveHar": "export_har make_har",
    "addons.script": "Script",
    "addons.view:Focus": "flow sig_change",
    "addons.view:View": "add focus get_by_id load_file resolve sig_view_add sig_view_update",
    "command:Command": "func",
    "command:CommandManager": "commands",
    "contentviews._registry:ContentviewRegistry": "on_change",
    "flow:Flow": "_backup from_state wait_for_resume",
    "hooks": "all_hooks",
    "http:MessageData": "content headers http_version timestamp_end timestamp_start trailers",
    "http:RequestData": "authority host method path port scheme",
    "http:ResponseData": "reason status_code",
    "io.compat": "migrate_flow",
    "io.io:FilteredFlowWriter": "fo",
    "io.tnetstring": "parse",
    "master:Master": "event_loop should_exit",
    "optmanager": "load_paths",
    "optmanager:OptManager": "deferred process_deferred update_defer",
    "proxy.commands": "StartHook",
    "proxy.events": "MessageInjected Start",
    "proxy.layers.http": "HTTPMode HttpRequestHeadersHook HttpResponseHeadersHook HttpResponseHook "
    "RequestData RequestEndOfMessage "
    "RequestHeaders RequestProtocolError ResponseData ResponseEndOfMessage ResponseHeaders ResponseProtocolError "
    "SendHttp",
    "proxy.layers.http._http2:Http2Connection": "h2_conn",
    "proxy.layers.http._http_h2:BufferedH2Connection": "stream_buffers",
    "proxy.layers.http:ErrorCode": "KILL",
    "proxy.layers.http:HttpLayer": "_handle_event connections event_to_child make_stream streams",
    "proxy.layers.http:HttpStream": "_handle_event check_body_size client_state flow mode request_body_buf "
    "start_request_stream state_consume_request_body stream_id",
    "proxy.mode_servers:ServerInstance": "listen_addrs mode start stop",
    "proxy.server:ConnectionHandler": "drain_writers server_event timeout_watchdog transports",
    "proxy.server:TimeoutWatchdog": "register_activity timeout",
    "utils.human": "parse_size",
}
_CONSOLE_PARTS = {
    "tools.console.keymap:Keymap": "add get",
    "tools.console.master:ConsoleMaster": "keymap spawn_editor ui window",
    "tools.console.flowlist:FlowListBox": "title",
    "tools.console.window:Window": "refresh stacks",
    "tools.console.window:WindowStack": "windows",
}
_WEB_PARTS = {"tools.web.app:DumpFlows": "_require_auth filecontents post"}


def missing() -> list[str]:
    has_console = "mitmproxy.tools.console.master" in sys.modules  # mitmdump should not pay for importing it
    parts = _PARTS | (_CONSOLE_PARTS if has_console else {})
    parts |= _WEB_PARTS if "mitmproxy.tools.web.app" in sys.modules else {}
    return [f"{owner}.{name}" for owner, names in parts.items() for name in names.split() if not _has(owner, name)]


def _has(owner: str, name: str) -> bool:
    """Whether mitmproxy has this name, as a member, an annotation or an attribute that a method sets."""
    try:
        found = pkgutil.resolve_name(f"mitmproxy.{owner}")
    except (ImportError, AttributeError):
        return False
    if hasattr(found, name):
        return True
    bases = getattr(found, "__mro__", ())
    methods = [member for base in bases for member in vars(base).values() if inspect.isfunction(member)]
    is_annotated = any(name in inspect.get_annotations(base) for base in bases)
    return is_annotated or any(_sets(inspect.unwrap(method), name) for method in methods)


def _sets(method: FunctionType, name: str) -> bool:
    steps = dis.get_instructions(method) if name in method.__code__.co_names else ()
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)
