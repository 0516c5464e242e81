"""The turns of one thread, among the flows that mitmproxy or mitmweb holds."""

from collections.abc import Iterator

from mitmproxy import flow as flows
from mitmproxy.exceptions import CommandError

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.display import listing
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.display.layout import Section
from mitmcodex.mitm.files.flowfile import record_of
from mitmcodex.mitm.flows import metadata_of
from mitmcodex.mitm.internals.builtin import listed_flows

NOT_A_TURN = "This flow is not one of Codex's turns. Choose a POST to /responses."


def turn_of(flow: flows.Flow) -> CapturedTurn | None:
    record = record_of(flow)
    return record if record and record.meta.kind == "turn" else None


def require_turn(flow: flows.Flow) -> CapturedTurn:
    if turn := turn_of(flow):
        return turn
    raise CommandError(NOT_A_TURN)


def flows_beside(flow: flows.Flow) -> Iterator[flows.Flow]:
    """The turns in the thread of a turn or a socket, oldest first, and those that a filter hides too."""
    known = metadata_of(flow)
    if known is None or known.kind not in ("turn", "socket"):
        raise CommandError(NOT_A_TURN)
    thread = listing.thread_of(known) or flow.id
    for other in sorted(listed_flows() or [flow], key=lambda f: f.timestamp_created):
        if (meta := metadata_of(other)) and meta.kind == "turn" and listing.thread_of(meta) == thread:
            yield other


def diff_page(flow: flows.Flow) -> list[Section]:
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
