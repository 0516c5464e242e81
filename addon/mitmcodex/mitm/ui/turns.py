"""The turns among a UI's flows, and how they belong together."""

import copy
from collections.abc import Iterator

from mitmproxy import http
from mitmproxy.exceptions import CommandError
from mitmproxy.flow import Flow

from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import TITLE
from mitmcodex.display import answers, listing, thread_tree
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.display.layout import Block, Section
from mitmcodex.mitm.files.flowfile import record_of
from mitmcodex.mitm.flows import has_unsent_edit, metadata_of, notes_of
from mitmcodex.mitm.internals import builtin
from mitmcodex.mitm.internals.flow_format import request_before_edit

_NOT_A_TURN = "This flow is not one of Codex's turns. Choose a POST to /responses."
_NOT_JSON = "The request is not valid JSON, so it cannot be sent."


def turn_of(flow: Flow | None) -> CapturedTurn | None:
    """Return a flow's turn, without any edit that was made after it had ended."""
    if isinstance(flow, http.HTTPFlow) and (meta := metadata_of(flow)) and meta.kind == "turn":
        if has_unsent_edit(flow, meta):
            edited, flow = flow, copy.copy(flow)
            flow.request = request_before_edit(edited) or edited.request
        return record_of(flow, meta)
    return None


def draft_of(flow: Flow) -> CapturedTurn:
    """Return a turn with its request as the user has edited it, sent or not."""
    meta = require_turn(flow).meta
    assert isinstance(flow, http.HTTPFlow)
    return record_of(flow, meta)


def unsent_edit(flow: Flow) -> list[Section]:
    """Lay out what the user has changed in a finished turn. Any other flow has nothing."""
    if not ((meta := metadata_of(flow)) and has_unsent_edit(flow, meta)):
        return []
    sent, edited = require_turn(flow), draft_of(flow)
    changes = [Block(_NOT_JSON)] if _is_unreadable(edited) else TurnDiff.between(sent, edited).page("")[-1].blocks
    advice = Block("Replay sends it, and Revert drops it. The rest of this page is the turn without it.", mark="!")
    return [Section("Your edit, not sent", [advice, *changes])]


def _is_unreadable(turn: CapturedTurn) -> bool:
    return turn.request.opaque is not None


def require_turn(flow: Flow) -> CapturedTurn:
    if turn := turn_of(flow):
        return turn
    raise CommandError(_NOT_A_TURN)


def thread_of(flow: Flow) -> str:
    """Return the thread of a turn's or a socket's flow. Raises `CommandError` for any other."""
    known = metadata_of(flow)
    if known is None or known.kind not in ("turn", "socket"):
        raise CommandError(_NOT_A_TURN)
    return listing.thread_of(known) or flow.id


def table(width: int, thread: str | None = None) -> list[str]:
    """Tabulate the turns of one thread, or all that the list shows."""
    places = {flow.id: place for place, flow in enumerate(builtin.listed_flows("@shown"), 1)}
    focus = builtin.console_focus()
    rows = [
        thread_tree.Row(
            f"{'>' * (flow is focus)}{places.get(flow.id, '')}",
            meta,
            str(flow.metadata[metadata.KEY].get("news", "")),
            notes_of(flow, meta),
        )
        for flow, meta in _listed()
        if (flow.id in places if thread is None else listing.thread_of(meta) == thread)
    ]
    return thread_tree.lines(rows, width) if rows else ["The list has no turn of Codex's."]


def diff_page(flow: Flow) -> list[Section]:
    """Compare a turn with its thread's previous one, or its parent's. A resend is compared with its original."""
    after = require_turn(flow)
    meta = after.meta
    if _is_unreadable(after):
        return [Section("There is nothing to compare", [Block(_NOT_JSON)])]
    if after.resent and not (first := same_turn(flow)[0]).resent:
        return TurnDiff.between(first, after).page(f"From turn {meta.number} to its resend")
    sent = ((other, known) for other, known in _listed() if not (other.intercepted and other.response is None))
    earlier = [(other, known) for other, known in sent if other.timestamp_created < flow.timestamp_created]
    parents = [meta.parent_thread] if meta.parent_thread and meta.thread_kind != TITLE else []
    for thread in (listing.thread_of(meta), *parents):
        turns = (turn_of(other) for other, known in reversed(earlier) if listing.thread_of(known) == thread)
        if before := next((turn for turn in turns if turn and can_be_previous(turn)), None):
            whose = "its parent's " if thread in parents else ""
            return TurnDiff.between(before, after).page(f"From {whose}turn {before.meta.number} to turn {meta.number}")
    return [Section("No earlier turn of this thread is in the list")]


def same_turn(flow: Flow) -> list[CapturedTurn]:
    """Return the original turn, if it is still listed, and then each resend of it."""
    own = require_turn(flow)
    found = (
        turn_of(other)
        for other, meta in _listed()
        if (meta.thread, meta.number, meta.prewarm) == (own.meta.thread, own.meta.number, False) and not meta.copied
    )
    asked = _first_asked(own)
    turns = [turn for turn in found if turn and (not asked or _first_asked(turn) in (0, asked))] or [own]
    originals = [turn for turn in turns if not turn.resent and turn.started_at <= own.started_at]
    return [*originals[-1:], *(turn for turn in turns if turn.resent)] or [own]


def comparison(flow: Flow, width: int) -> str:
    first, *others = same_turn(flow)
    return answers.side_by_side(first, others, width) if others else ""


def _first_asked(turn: CapturedTurn) -> float:
    """Return when the original turn started, or 0 if that is not known, as after `mitmdump -C`."""
    return turn.meta.first_asked or (0 if turn.resent and not turn.meta.copied else turn.started_at)


def _listed() -> Iterator[tuple[http.HTTPFlow, TurnMetadata]]:
    """Yield every turn in the list, oldest first, with those that a filter hides."""
    for flow in sorted(builtin.listed_flows(), key=lambda flow: flow.timestamp_created):
        if isinstance(flow, http.HTTPFlow) and (meta := metadata_of(flow)) and meta.kind == "turn":
            yield flow, meta
