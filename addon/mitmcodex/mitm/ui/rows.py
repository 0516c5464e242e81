"""Make each line of a UI's list say what it is.

mitmweb has a column for comments, which gets the width only if the path has none. The console has no such column,
and gets a key for a table.
"""

import attrs
from mitmproxy import ctx, http, log
from mitmproxy.addonmanager import Loader
from mitmproxy.flow import Flow

from mitmcodex.captures import metadata
from mitmcodex.captures.naming import named
from mitmcodex.captures.threads import ThreadBook
from mitmcodex.mitm import flows
from mitmcodex.mitm.files.flowfile import record_of
from mitmcodex.mitm.internals import builtin, read_file
from mitmcodex.mitm.internals.flow_format import request_before_edit
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol.text import one_line

_COLUMNS = ["comment"]
_TELLS_OF_EDIT = "codex_tells_of_edit"
"""In a flow's metadata while its row tells of an edited request."""
_KEYS = {
    "t": ("codex.list", "List Codex's turns"),
    "T": ("codex.show @focus", "Show this Codex turn"),
    "c": ("codex.edit @focus", "Edit what is new in this Codex turn"),
}


@attrs.define(eq=False, slots=False)
class Rows:
    name: str = "codex-rows"
    _threads: ThreadBook = attrs.field(factory=ThreadBook)

    def load(self, loader: Loader) -> None:
        read_file.before_filter(self._describe_turn)

    def running(self) -> None:
        if builtin.is_mitmweb() and not ctx.options.has_changed("web_columns"):
            ctx.options.web_columns = _COLUMNS
        builtin.on_listed(self._describe)
        for flow in builtin.listed_flows():
            self._describe(flow)
        for key, (command, text) in _KEYS.items():
            for context in ("flowlist", "flowview"):
                builtin.bind_unless_taken(key, command, context, text)
        if builtin.console_width():
            say("mitmcodex: press t for a table of Codex's turns, and T to read one.", log.ALERT)

    def _describe(self, flow: Flow) -> None:
        """Bring a flow's comment up to date when the list changes, since a duplicate, mark or edit runs no hook."""
        before = flow.comment
        if flows.flow_kind(flow) in ("turn", "socket"):
            builtin.set_console_heading("")  # Codex has found the proxy
        if flows.flow_kind(flow) == "turn":
            self._describe_turn(flow)
        elif builtin.is_mitmweb() and "path" not in ctx.options.web_columns:
            flows.set_comment(flow, _plain_row(flow))
        if flow.comment != before:
            builtin.show_change(flow)

    def _describe_turn(self, flow: Flow) -> None:
        """Give a turn today's comment and tags. A file from an earlier release, or a scrubbed one, lacks them."""
        if not (isinstance(flow, http.HTTPFlow) and (known := flows.metadata_of(flow)) and known.kind == "turn"):
            return
        origin = flow.metadata[metadata.KEY].get("flow", flow.id)
        if origin != flow.id and builtin.listed_flow(str(origin)):
            flow.is_replay, known = "request", attrs.evolve(known, copied=True)
        if not (flow.live or known.thread_name):
            known = next(named([record_of(flow, known)], self._threads)).meta
        was_edited = flow.metadata.pop(_TELLS_OF_EDIT, False)
        if is_edited := request_before_edit(flow) is not None:
            flow.metadata[_TELLS_OF_EDIT] = True
        flows.record_turn(flow, known, None if is_edited or was_edited else flows.stored_news(flow))


def _plain_row(flow: Flow) -> str:
    """Describe a flow that is no turn, as the columns that we hid would have."""
    if not isinstance(flow, http.HTTPFlow):
        return f"{flow.type} {':'.join(map(str, flow.server_conn.address or ()))}"
    if socket := flows.socket_comment(flow):
        return " | ".join([socket, *flows.states_of(flow)])
    result = flow.error.msg if flow.error else str(flow.response.status_code) if flow.response else ""
    asked = one_line(f"{flow.request.method} {flow.request.pretty_url.partition('?')[0]}", 120)
    return " | ".join(filter(None, [asked, result, *flows.states_of(flow)]))
