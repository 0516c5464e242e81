"""The two kinds of check that are data: a conversation, and a failure of the backend."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs

from mitmcodex.conformance import items
from mitmcodex.conformance.endings import Ending
from mitmcodex.conformance.judging import require_answered, require_delivered, require_history
from mitmcodex.conformance.player import Thread, Turn
from mitmcodex.conformance.stage import Failed, Skipped, Stage
from mitmcodex.testing import Received, Reply
from mitmcodex.testing.replies import Json, text_of

type Play = Callable[[Stage], Awaitable[None]]


@attrs.frozen
class Step:
    """One request, and the model's answer."""

    sends: Sequence[Json] | Callable[[], Sequence[Json]]
    """A function puts off making large items."""
    gets: Sequence[Json] | Callable[[], Sequence[Json]] = ()
    after: Sequence[Json] | None = None
    """Replaces the history first, so that the request is a full one."""
    prewarm: bool = False
    reply: Mapping[str, Any] = attrs.field(factory=dict)
    """More fields of the backend's `Reply`."""

    async def play(self, thread: Thread, extra_time: float = 0.0) -> Turn:
        sends, gets = (part() if callable(part) else part for part in (self.sends, self.gets))
        if self.after is not None:
            thread.replace_history(self.after)
        reply = Reply(items=gets, **self.reply)
        return await thread.turn(sends, reply, prewarm=self.prewarm, extra_time=extra_time + reply.delay)


def chat(question: str, answer: str, **reply: Any) -> Step:
    return Step([items.user(question)], [items.answer(answer)], reply=reply)


@attrs.frozen
class Conversation:
    """Steps that must all be answered, with the whole history at the backend and the whole answer at Codex."""

    steps: Sequence[Step]
    kinds: Sequence[str] = ()
    """The kinds of item to judge. See `require_history`."""
    field: str = ""
    needs_socket: str = ""
    """Why the check does not apply over HTTPS."""
    over_https: bool = False
    compresses: bool = False
    is_large: bool = False

    async def __call__(self, stage: Stage) -> None:
        await self.play(stage)

    async def play(self, stage: Stage) -> Thread:
        async with Thread(stage, over_https=self.over_https) as thread:
            thread.compresses = self.compresses
            if self.needs_socket:
                await require_socket(thread, self.needs_socket)
            for step in self.steps:
                turn = await step.play(thread, 2 * stage.patience if self.is_large else 0)
                if step.prewarm:
                    continue  # Codex goes on after a failed one
                await require_history(stage, turn, self.kinds, self.field)
                require_answered(turn)
                if step.reply.get("streams_items", True):
                    await require_delivered(stage, turn, self.kinds, self.field)
                else:
                    thread.history = list(thread.truth)  # a retry must not be blamed for what Codex never reads
        return thread


@attrs.frozen
class Failure:
    """The backend fails a request, and Codex must learn of it in a form that it acts on."""

    reply: Callable[[Received], Reply | None]
    """The backend's answer, or None once it has recovered."""
    should: str
    """What Codex should get, to follow "Codex should have got"."""
    accepts: Callable[[Ending], bool]
    is_passing: bool = False
    """True fails only the first request, so the proxy or Codex can succeed by trying again."""

    async def __call__(self, stage: Stage) -> None:
        await wait_for_recovery(stage)
        stage.was_upset = True
        asked: list[Received] = []

        def fail(seen: Received) -> Reply | None:
            asked.append(seen)
            return None if self.is_passing and len(asked) > 1 else self.reply(seen)

        async with Thread(stage) as thread:
            thread.replace_history([items.user("Good morning."), items.answer("And to you.")])
            reply = Reply(items=[items.answer("It worked this time.")])
            turn = await thread.turn([items.user("Try this.")], reply, first=fail, retries=int(self.is_passing))
        if not asked:
            require_answered(turn)
        ending = turn.endings[0]
        was_retried_by_proxy = ending.kind == "completed" and any(seen.output == turn.produced for seen in asked)
        if was_retried_by_proxy and len(turn.endings) == 1:
            await require_delivered(stage, turn, ["assistant"])
            require_streamed_text(turn)
        elif not self.accepts(ending):
            raise Failed(f"Codex should have got {self.should}, but it got {ending.what}.")
        elif len(turn.endings) > 1 and not _is_refusal(turn.ending):
            require_answered(turn)  # a proxy that died of the failure also makes Codex retry


def in_posts_too(play: Play) -> Play:
    """Return a check that a proxy with a socket must pass twice, since it serves POSTs with other code.

    Such a proxy may buffer its POSTs, as stock mitmdump does. So `streaming` and `client-leaves` are not played twice.
    """

    async def play_twice(stage: Stage) -> None:
        has_both = stage.takes_sockets and await takes_posts(stage)
        await play(stage)
        if not has_both:
            return
        stage.takes_sockets = False
        try:
            await play(stage)
        except Failed as fault:
            raise Failed(f"This works on the socket, but not in the POSTs that Codex falls back to. {fault}") from None
        except Skipped:
            raise Skipped("This works on the socket. The proxy then refused every request, POSTs too.") from None
        finally:
            stage.takes_sockets = True

    return play_twice


async def takes_posts(stage: Stage) -> bool:
    """Whether a plain conversation works in POSTs. If it does not, `https-fallback` reports that."""
    if stage.takes_posts is None:
        try:
            await Conversation([chat("One.", "Two."), chat("Three.", "Four.")], over_https=True).play(stage)
            stage.takes_posts = True
        except Failed:
            stage.takes_posts = False
    return stage.takes_posts


def require_streamed_text(turn: Turn) -> None:
    """Require that the text deltas, which the user reads as they come, add up to the answer."""
    deltas = [event.get("delta") for event in turn.events if event.get("type") == "response.output_text.delta"]
    streamed, said = "".join(map(str, deltas)), "".join(map(text_of, turn.produced))
    if streamed != said:
        raise Failed(f"The text deltas should have added up to {said[:200]!a}, but they gave {streamed[:200]!a}.")


async def require_socket(thread: Thread, reason: str) -> None:
    await thread.connect()
    require_clean_upgrade(thread)
    if not thread.on_socket:
        raise Skipped(f"The proxy takes no socket, and over HTTPS {reason}.")


def require_clean_upgrade(thread: Thread) -> None:
    if thread.refusal and thread.refusal.status != 426:
        raise Failed(f"Codex should have got a socket or a 426, but it got {thread.refusal.what}.")


async def wait_for_recovery(stage: Stage) -> None:
    """Wait until the proxy serves again, since a pool may bench an account for an earlier check's error."""
    deadline = time.monotonic() + stage.timeout / 2
    while stage.was_upset:
        async with Thread(stage) as thread:
            turn = await thread.turn([items.user("Are you back?")], Reply(items=[items.answer("Yes.")]), retries=0)
        if turn.seen or not _is_refusal(turn.ending):
            stage.was_upset = False  # it serves, or else is broken in a way that the check will report
        elif time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        else:
            raise Skipped(
                f"Since an earlier check's error, the proxy refuses every request, as a pool may: Codex got "
                f"{turn.ending.what}. Restart the proxy, and run this check alone."
            )


def _is_refusal(ending: Ending) -> bool:
    """Whether the proxy answered with an error, as a pool does that has benched its account."""
    return bool(ending.status or ending.error)
