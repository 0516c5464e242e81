"""A capture's turns, each with what it takes to find it and to give its response again."""

import math
from collections.abc import Iterable, Iterator, Sequence

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.recording.shorthand import STALL
from mitmcodex.playback.cassette import is_compaction
from mitmcodex.playback.history import History
from mitmcodex.playback.matching import Matcher, MatchKey
from mitmcodex.playback.subagents import Report, final_report
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route


@attrs.frozen(eq=False, kw_only=True, repr=False)
class RecordedTurn:
    name: str
    route: Route
    model: str
    history: History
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
    output: Sequence[Item] = ()
    compacts: bool = False
    """Whether its answer replaces the thread's history."""
    tells_sessions: bool = True
    """False in a cassette from before they kept Codex's lists of running commands."""

    @property
    def key(self) -> MatchKey:
        return self.history.key

    @property
    def calls(self) -> list[Item]:
        return [item for item in self.output if item.is_tool_call]

    @property
    def said(self) -> str:
        """All the text of its response."""
        return "\n".join(item.text for item in self.output)


def recorded_turns(
    capture: Iterable[CapturedTurn], matcher: Matcher, *, has_settings: bool = False
) -> Iterator[RecordedTurn]:
    number, known, compacted = 0, dict[Item, Item](), dict[str, Items]()
    for turn in capture:
        meta, route = turn.meta, turn.request.route
        number += meta.kind == "turn"
        stopped = meta.kind == "turn" and meta.outcome in ("interrupted", "cancelled")
        is_bare_fault = meta.outcome == "failed" and turn.request.fields.keys() <= {"model", "stream"}
        if _reached_backend(turn) and (turn.status or stopped):
            items = tuple(known.setdefault(item, item) for item in turn.request.items)  # a flow has copies of its own
            asked = attrs.evolve(turn.request, items=items) if route.carries_text else Request(route=route)
            compacts = is_compaction(asked) and meta.outcome == "completed" and turn.status == 200
            yield RecordedTurn(
                name=f"#{number}, turn {meta.number} of thread {meta.thread.removeprefix('thread-') or '-'}"
                if route.is_turn
                else route.name,
                route=route,
                model=turn.request.model,
                history=History.of(asked, matcher, compacted.get(meta.thread, ()) if route.is_turn else ()),
                compacts=compacts,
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
                output=tuple(turn.reply.items) if route.is_turn else (),
                tells_sessions=has_settings or turn.started_at > 0,
            )
            if compacts:
                compacted[meta.thread] = compacted.get(meta.thread, ()) + items


def _reached_backend(turn: CapturedTurn) -> bool:
    meta = turn.meta
    if meta.prewarm or (meta.kind == "turn" and not meta.complete and meta.socket):
        return False
    return bool(meta.attempts) or meta.outcome != "denied" or turn.status == 200
