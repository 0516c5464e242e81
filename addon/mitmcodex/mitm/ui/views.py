"""A turn's content views. `Codex` is chosen automatically, and the others by hand."""

from mitmproxy import contentviews, ctx, http
from mitmproxy.addonmanager import Loader
from mitmproxy.contentviews import Contentview, Metadata
from mitmproxy.flow import Flow

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.display import layout, pages, rendering
from mitmcodex.mitm.flows import flow_kind, metadata_of
from mitmcodex.mitm.internals import builtin
from mitmcodex.mitm.ui import turns
from mitmcodex.mitm.ui.editing import EditView
from mitmcodex.mitm.ui.turns import turn_of
from mitmcodex.protocol import routes
from mitmcodex.protocol.text import printable

_ABOVE_BUILT_INS = 3
_NOT_OURS = "This is not one of Codex's turns. Choose the view auto."
_EDIT_IN_CONSOLE = "While a turn is held, c opens its new items in your editor, and a sends it."
_EDIT_IN_MITMWEB = """While a turn is held, Edit has each new text on a line of its own.
Or use the command bar, under Options:
  codex.replace @{id} OLD NEW
  codex.set @{id} text|model|effort VALUE"""
"""By id, since Codex sends its title request beside a thread's first turn, and both are then held."""
_BAD_EDIT = """Your edit is not valid JSON, and was not sent.
Mend it or revert it: if you resume the turn now, it fails."""
_STOP_IN_CONSOLE = "This resend is running. To stop it, press X."
_STOP_IN_MITMWEB = """This resend is running. Delete stops it and drops its row.
To stop it and keep the row, use the command bar, under Options:
  flow.kill @{id}"""
"""mitmweb's Abort is only for a held flow."""
_QUEUED = "This resend has not started. Replays go one at a time."
_WIDTH_IN_MITMWEB = 76
"""It does not wrap lines itself, and its pane is half of the window: about this much on a laptop."""


def width() -> int:
    return columns - 1 if (columns := builtin.console_width()) else _WIDTH_IN_MITMWEB


class TranscriptView(Contentview):
    """A request as a transcript, a response as its items, and a socket's frames one by one."""

    def __init__(self, *, full: bool) -> None:
        self.full = full

    @property
    def name(self) -> str:
        return "Codex-full" if self.full else "Codex"

    def render_priority(self, data: bytes, metadata: Metadata) -> float:
        if self.full or not isinstance(flow := metadata.flow, http.HTTPFlow):
            return -1
        if metadata.websocket_message:  # of any capture, also a flow file made without mitmcodex
            is_ours = routes.Route("POST", flow.request.path).name == routes.RESPONSES
        else:
            is_ours = flow_kind(flow) == "turn" and metadata_of(flow) is not None
        return _ABOVE_BUILT_INS if is_ours else -1

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        if metadata.websocket_message:
            if self.full:
                return printable(rendering.pretty(data))
            return layout.blocks_text([rendering.frame_block(data).clipped(20, 2000)], width()).lstrip()
        turn = turn_of(metadata.flow)
        if turn is None:
            return _NOT_OURS
        assert metadata.flow
        preface = _preface(metadata.flow, turn, full=self.full)
        if isinstance(metadata.http_message, http.Response):
            page = [pages.reply(turn), pages.journey(turn), *[pages.event_counts(turn)] * self.full]
        elif self.full:
            page = [pages.journey(turn), pages.conversation(turn)]
        else:  # both UIs cut a long view short
            page = pages.brief_page(turn, width(), ctx.options.content_view_lines_cutoff - preface.count("\n") - 2)
        return "\n\n".join(filter(None, [preface, layout.as_text(page, width())]))


def _preface(flow: Flow, turn: CapturedTurn, *, full: bool) -> str:
    """Say what the user must know before the page: how to go on, or that an edit was not sent."""
    in_console = bool(builtin.console_width())
    if edit := turns.unsent_edit(flow):
        return layout.as_text(edit, width())
    if flow.intercepted and turn.status is None:
        if turn.request.opaque is not None:
            return _BAD_EDIT
        return "" if full else _EDIT_IN_CONSOLE if in_console else _EDIT_IN_MITMWEB.format(id=flow.id)
    if full or not turn.resent:
        return ""
    running = _STOP_IN_CONSOLE if in_console else _STOP_IN_MITMWEB.format(id=flow.id)
    state = "" if turn.meta.outcome != "running" else running if flow.live else _QUEUED
    return "\n\n".join(filter(None, [state, turns.comparison(flow, width())]))


class CompareView(Contentview):
    name = "Codex-compare"

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        if metadata.flow and turn_of(metadata.flow):
            return turns.comparison(metadata.flow, width()) or "The list has no other answer to this turn. Replay it."
        return _NOT_OURS


class FrameView(Contentview):
    name = "Codex-frame"

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        turn = turn_of(metadata.flow)
        return layout.as_text([pages.client_frame(turn)], width()) if turn else _NOT_OURS


class DiffView(Contentview):
    name = "Codex-diff"

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        if metadata.flow and turn_of(metadata.flow):
            return layout.as_text(turns.diff_page(metadata.flow), width())
        return _NOT_OURS


class Views:
    name = "codex-views"
    _views = (TranscriptView(full=False), TranscriptView(full=True), FrameView(), DiffView(), CompareView(), EditView())

    def load(self, loader: Loader) -> None:
        for view in self._views:
            if contentviews.registry.get(view.name) is not view:  # a reload brings the same objects
                contentviews.add(view)

    def running(self) -> None:
        builtin.on_console_focus(self._redraw)

    def response(self, flow: http.HTTPFlow) -> None:
        if builtin.console_focus() is flow:
            self._redraw()

    error = response

    def _redraw(self) -> None:
        """Redraw the focused turn. The console caches a view by its bytes, and ours also show the outcome."""
        if (focused := builtin.console_focus()) and flow_kind(focused) == "turn":
            builtin.redraw(self._views[0])
