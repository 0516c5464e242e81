"""What each conversation in a proxy is doing, for `mitmcodex status`.

A turn pays for a few assignments here. Commands are parsed, and texts are made, only when someone asks.
"""

import time
from collections.abc import Iterable
from typing import Literal

import attrs
from cachetools import LRUCache

from mitmcodex.actions.labels import label_of
from mitmcodex.actions.tracker import find
from mitmcodex.captures.threads import FORK, MAIN, SIDE_CHAT, TITLE, ThreadBook, excerpt, thread_kind
from mitmcodex.channel.events import Activity, Conversation, QuotaWindow
from mitmcodex.conversation.turn import Turn, Verdict
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.quota import GENERAL, Quota
from mitmcodex.protocol.text import one_line
from mitmcodex.protocol.workspaces import project_of

IDLE_SECONDS = 10 * 60
"""How long a conversation is listed after its last answer."""
ACTING_SECONDS = 2 * 3600
_REMEMBERED = 256
_WIDTH = 200


@attrs.define
class _Seen:
    project: str = ""
    model: str = ""
    account: str | None = None
    context_tokens: int | None = None
    headers: Headers = attrs.field(factory=dict)
    calls: tuple[Item, ...] = ()
    """Those in the latest answer of its own thread, which Codex is now carrying out."""
    socket: str | None = None
    outcome: str = "completed"
    ended_at: float = 0.0
    denial: Verdict | None = None


@attrs.define(eq=False)
class Board:
    _threads: ThreadBook
    _seen: LRUCache[str, _Seen] = attrs.field(factory=lambda: LRUCache(_REMEMBERED))

    def note(self, turn: Turn) -> None:
        """Take in a turn that has ended."""
        if not (found := self._find(turn)):
            return
        seen, is_own = found
        seen.ended_at = time.time()
        observed = (verdict for verdict in reversed(turn.verdicts) if verdict.action == "deny" and not verdict.enforced)
        seen.denial = next(observed, seen.denial)
        if turn.attempts:
            seen.account, seen.headers = turn.account, turn.reply.headers or seen.headers
        if is_own:
            seen.socket, seen.outcome, seen.calls = turn.socket, turn.outcome, ()
            if turn.outcome == "completed" and any(item.is_tool_call for item in turn.reply.items):
                seen.calls = tuple(item for item in turn.kept.reply.items if item.is_tool_call)
            if usage := turn.reply.usage:
                seen.context_tokens = usage.input + usage.output

    def note_closed(self, socket: str) -> None:
        """A Codex that has closed its socket was stopped, and is no longer carrying out a call."""
        for seen in self._seen.values():
            if seen.socket == socket:
                seen.calls = ()

    def activity(self, running: Iterable[Turn]) -> Activity:
        """Describe the conversations at work and those that just were, the latest first."""
        asking = {
            self._id(turn): turn for turn in sorted(running, key=lambda turn: -turn.started_at) if self._find(turn)
        }
        now = time.time()
        listed = [
            self._describe(key, seen, asking.get(key))
            for key, seen in list(self._seen.items())
            if key in asking or now - seen.ended_at < (ACTING_SECONDS if seen.calls else IDLE_SECONDS)
        ]
        return Activity(sorted(listed, key=lambda each: (each.state == "idle", -each.since)))

    def _find(self, turn: Turn) -> tuple[_Seen, bool] | None:
        """Return the turn's conversation, and whether the turn is of its own thread. None if it is no work of one."""
        request = turn.request
        if turn.prewarm or not request.route.is_turn or (kind := thread_kind(request.turn_metadata)) == TITLE:
            return None
        if (seen := self._seen.get(key := self._id(turn))) is None:
            seen = self._seen[key] = _Seen(project_of(turn.kept.request))
        if is_own := kind in (MAIN, FORK):
            seen.model = request.model
        return seen, is_own

    def _id(self, turn: Turn) -> str:
        thread = self._threads.get(turn.request.thread)
        is_side_chat = thread and thread.kind == SIDE_CHAT
        return (thread.parent if thread and is_side_chat else "") or turn.request.session or turn.socket or ""

    def _describe(self, key: str, seen: _Seen, asking: Turn | None) -> Conversation:
        state: Literal["thinking", "acting", "idle"] = "thinking" if asking else "acting" if seen.calls else "idle"
        if asking:
            action = "waiting for the model"
        elif seen.calls:
            action = excerpt(label_of(find(seen.calls)), _WIDTH) or "waiting for a command"
        else:
            action = "waiting for you" + f" (last turn: {seen.outcome})" * (seen.outcome != "completed")
        thread, denial = self._threads.get(key), seen.denial
        answering = asking if asking and asking.attempts else None
        quotas = Quota.all_in(answering.reply.headers if answering else seen.headers)
        return Conversation(
            id=one_line(key),
            name=thread.name if thread else "",
            project=one_line(seen.project),
            model=one_line(seen.model),
            account=answering.account if answering else seen.account,
            context_tokens=seen.context_tokens,
            state=state,
            action=action,
            since=asking.started_at if asking else seen.ended_at,
            observed_denial=excerpt(f"{denial.plugin}: {denial.reason}", 2 * _WIDTH) if denial else None,
            quota=[
                QuotaWindow(window.label, window.used_percent, window.reset_at)
                for quota in quotas
                if quota.limit == GENERAL
                for window in quota.windows
            ],
        )
