"""A capture's turns, each with what it takes to find it and to give its response again."""

import math
from collections.abc import Iterable, Iterator, Sequence

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording.shorthand import STALL
from mitmcodex.playback.matching import Matcher, MatchKey
from mitmcodex.playback.subagents import Report, final_report, reports_in
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route


@attrs.frozen(eq=False, kw_only=True, repr=False)
class RecordedTurn:
    name: str
    route: Route
    model: str
    key: MatchKey
    status: int
    headers: Headers
    body: bytes
    stopped: bool = False
    """Whether the client ended the response, by steering or by hanging up."""
    pacing: Sequence[tuple[int, int]] = ()
    stall: float = 0.0
    """Seconds of silence after its events, and before it fails."""
    opening: Request | None = None
    """Its settings and base prompt. None for a failure that was written without any, and so suits them all."""
    thread: str = ""
    parent_thread: str = ""
    report: Report | None = None
    """A subagent's answer to its parent."""
    heard: tuple[Report, ...] = ()
    """The other agents' messages in its history."""


def recorded_turns(capture: Iterable[CapturedTurn], matcher: Matcher) -> Iterator[RecordedTurn]:
    number = 0
    for turn in capture:
        meta, route = turn.meta, turn.request.route
        number += meta.kind == "turn"
        stopped = meta.kind == "turn" and meta.outcome in ("interrupted", "cancelled")
        is_bare_fault = meta.outcome == "failed" and turn.request.fields.keys() <= {"model", "stream"}
        if _reached_backend(turn) and (turn.status or stopped):
            yield RecordedTurn(
                name=f"#{number}, turn {meta.number} of thread {meta.thread.removeprefix('thread-') or '-'}"
                if route.is_turn
                else route.name,
                route=route,
                model=turn.request.model,
                key=matcher.key(turn.request) if route.carries_text else MatchKey(()),
                status=turn.status or 200,
                headers=turn.response_headers,
                body=turn.response_body,
                stopped=stopped,
                pacing=meta.pacing,
                stall=(meta.seconds or math.inf) if meta.error_code == STALL else 0.0,
                opening=None if is_bare_fault else Request(fields=turn.request.fields, items=turn.request.items[:2]),
                thread=meta.thread,
                parent_thread=meta.parent_thread,
                report=final_report(turn.request.items, turn.reply.items) if meta.parent_thread else None,
                heard=reports_in(turn.request.items),
            )


def _reached_backend(turn: CapturedTurn) -> bool:
    meta = turn.meta
    if meta.prewarm or (meta.kind == "turn" and not meta.complete and meta.socket):
        return False
    return bool(meta.attempts) or meta.outcome != "denied" or turn.status == 200
