"""The turns among a UI's flows, and their content views. `Codex` is chosen automatically, and the others by hand."""

from collections.abc import Iterator

from mitmproxy import contentviews, ctx, http
from mitmproxy.addonmanager import Loader
from mitmproxy.contentviews import Contentview, Metadata
from mitmproxy.exceptions import CommandError
from mitmproxy.flow import Flow

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.display import layout, listing, pages, rendering
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.display.layout import Section
from mitmcodex.mitm.files.flowfile import record_of
from mitmcodex.mitm.flows import kind_of, metadata_of
from mitmcodex.mitm.internals import builtin
from mitmcodex.protocol import routes
from mitmcodex.protocol.text import printable

_ABOVE_BUILT_INS = 3
_NOT_A_TURN = "This flow is not one of Codex's turns. Choose a POST to /responses."
_NOT_OURS = "This is not one of Codex's turns. Choose the view auto."
_WIDTH_IN_MITMWEB = 76
"""It does not wrap lines itself, and its pane is half of the window: about this much on a laptop."""


def width() -> int:
    return columns - 1 if (columns := builtin.console_width()) else _WIDTH_IN_MITMWEB


def turn_of(flow: Flow | None) -> CapturedTurn | None:
    if isinstance(flow, http.HTTPFlow) and (meta := metadata_of(flow)) and meta.kind == "turn":
        return record_of(flow, meta)
    return None


def require_turn(flow: Flow) -> CapturedTurn:
    if turn := turn_of(flow):
        return turn
    raise CommandError(_NOT_A_TURN)


def flows_beside(flow: Flow) -> Iterator[Flow]:
    """The turns in the thread of a turn or a socket, oldest first, and those that a filter hides too."""
    known = metadata_of(flow)
    if known is None or known.kind not in ("turn", "socket"):
        raise CommandError(_NOT_A_TURN)
    thread = listing.thread_of(known) or flow.id
    for other in sorted(builtin.listed_flows() or [flow], key=lambda f: f.timestamp_created):
        if (meta := metadata_of(other)) and meta.kind == "turn" and listing.thread_of(meta) == thread:
            yield other


def diff_page(flow: Flow) -> list[Section]:
    """What changed since the thread's previous turn."""
    after, before = require_turn(flow), None
    for other in flows_beside(flow):
        if other is flow:
            break
        if (turn := turn_of(other)) and can_be_previous(turn):
            before = turn
    if before is None:
        return [Section("No earlier turn of this thread is in the list")]
    title = f"From turn {before.meta.number} to turn {after.meta.number}"
    return TurnDiff.between(before, after).page(title)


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
        if metadata.websocket_message:  # of any capture, so that a stock one reads well too
            is_ours = routes.Route("POST", flow.request.path).name == routes.RESPONSES
        else:
            is_ours = kind_of(flow) == "turn" and metadata_of(flow) is not None
        return _ABOVE_BUILT_INS if is_ours else -1

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        if metadata.websocket_message:
            if self.full:
                return printable(rendering.pretty(data))
            return layout.blocks_text([rendering.frame_block(data).clipped(20, 2000)], width()).lstrip()
        turn = turn_of(metadata.flow)
        if turn is None:
            return _NOT_OURS
        journey = pages.journey(turn)
        if isinstance(metadata.http_message, http.Response):
            return layout.as_text([pages.reply(turn), journey, *[pages.event_counts(turn)] * self.full], width())
        # Both UIs cut a long view short, which would hide the newest items.
        head = layout.as_text([journey], width())
        height = None if self.full else ctx.options.content_view_lines_cutoff - head.count("\n") - 3
        conversation = pages.conversation(turn, full=self.full, width=width(), height=height)
        return f"{head}\n\n{layout.as_text([conversation], width())}"


class FrameView(Contentview):
    name = "Codex-frame"

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        turn = turn_of(metadata.flow)
        return layout.as_text([pages.client_frame(turn)], width()) if turn else _NOT_OURS


class DiffView(Contentview):
    name = "Codex-diff"

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        if metadata.flow and turn_of(metadata.flow):
            return layout.as_text(diff_page(metadata.flow), width())
        return _NOT_OURS


class Views:
    name = "codex-views"
    _views = (TranscriptView(full=False), TranscriptView(full=True), FrameView(), DiffView())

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
        """The console caches a view by the message's bytes, but ours also tell of attempts, verdicts and outcome."""
        if (focused := builtin.console_focus()) and kind_of(focused) == "turn":
            builtin.redraw(self._views[0])
