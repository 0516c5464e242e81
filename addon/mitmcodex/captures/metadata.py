"""What a flow records about its turn, beside the request and the response. This is a stored format."""

from typing import Any, Literal

import attrs
import msgspec

from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.prices import tier_of
from mitmcodex.conversation.reply import Usage
from mitmcodex.conversation.turn import QUOTED_MESSAGE, Attempt, Attempted, Outcome, Turn, Verdict
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.text import one_line, printable

VERSION = 1
KEY = "codex"
"""Its place in `flow.metadata`."""


class Unreadable(Exception):
    """The message says why and what to do, as the end of a sentence about the file."""


@attrs.frozen(kw_only=True, slots=False)  # with frozen slots it takes three times as long to make
class TurnMetadata(Attempted):
    version: int = VERSION
    kind: Literal["turn", "sibling", "socket", "other"]
    """Only a turn or a sibling call has the fields below."""
    number: int = 0
    """Counts the turns of a thread from 1. A prewarm has 0."""
    thread: str = ""
    thread_name: str = ""
    thread_kind: str = ""
    """Empty in older captures. `naming.named` fills in all of a thread's facts."""
    parent_thread: str = ""
    titled: bool = False
    """Whether the name is a title that the model gave."""
    model: str = ""
    answered_by: str = ""
    """The model that the response names, if that is another one."""
    tier: str = ""
    """The service tier, unless it is the standard one. Older captures have it only in their request."""
    socket: str | None = None
    """The id of the socket's flow."""
    target: str = ""
    """The path and query that the client asked for."""
    client_headers: dict[str, str] = attrs.field(factory=dict)
    """Those of the handshake or the POST, without credentials."""
    frame: bytes | None = attrs.field(default=None, repr=False)
    """What the client sent, less what a guard took out. None when the flow's request body is just that."""
    prewarm: bool = False
    incremental: bool = False
    complete: bool = True
    items: int = 0
    new_items: int = 0
    edited: bool = False
    """Whether an addon or the user changed the request after the plugins."""
    copied: bool = False
    """Whether it is a duplicate that was made in a UI, and never sent."""
    first_asked: float = 0.0
    """For a resend, when the original started, if that is known. A thread and a number may name several turns."""
    moved_from: str = ""
    """The account of the thread's previous turn, if another one served this."""
    attempts: list[Attempt] = attrs.field(factory=list)
    verdicts: list[Verdict] = attrs.field(factory=list)
    withheld: list[str] = attrs.field(factory=list)
    """The plugins that judged text which this record lacks, because a guard took it out."""
    outcome: Outcome = "running"
    error_code: str = ""
    error_message: str = ""
    response_id: str = ""
    delivered_items: int = 0
    """How many of the response's items reached the client."""
    usage: Usage | None = None
    seconds: float | None = None
    held: float = 0.0
    """The seconds for which the user or an addon held the request. `seconds` and `pacing` leave them out."""
    pacing: list[tuple[int, int]] = attrs.field(factory=list)

    @classmethod
    def of(cls, turn: Turn, number: int = 0, *, edited: bool = False, thread: Thread | None = None) -> "TurnMetadata":
        """Gather a turn's facts. Text is made printable, since a flow with a lone surrogate cannot be saved."""
        turn = turn.kept
        request, failure = turn.request, turn.failure
        thread = thread or (Thread.of(turn.sent) if request.route.is_turn else Thread())
        answered_by = as_text(turn.reply.response.get("model"))
        return cls(
            kind="turn" if request.route.is_turn else "sibling",
            number=number,
            thread=one_line(request.thread),
            thread_name=thread.name,
            thread_kind=thread.kind,
            parent_thread=thread.parent,
            titled=thread.titled,
            model=one_line(turn.sent.model),
            answered_by="" if answered_by == turn.sent.model else one_line(answered_by),
            tier=tier_of(turn.sent, turn.reply.response),
            socket=turn.socket,
            target=printable(request.route.target),
            client_headers={name: printable(value) for name, value in turn.client_headers.items()},
            frame=None if turn.socket is None and turn.frame is turn.sent.body else turn.frame,
            prewarm=turn.prewarm,
            incremental=turn.incremental,
            complete=turn.complete,
            items=len(request.items),
            new_items=len(request.items) - turn.new_from,
            edited=edited,
            attempts=list(turn.attempts),
            verdicts=[attrs.evolve(verdict, reason=printable(verdict.reason)) for verdict in turn.verdicts],
            withheld=list(turn.withheld),
            outcome=turn.outcome,
            error_code=one_line(failure.code) if failure else "",
            error_message=one_line(failure.message, 1000) if failure else "",
            response_id=one_line(turn.reply.id),
            delivered_items=len(turn.reply.items),
            usage=turn.reply.usage,
            seconds=turn.seconds,
            held=turn.held,
            pacing=turn.pacing,
        )

    @classmethod
    def load(cls, stored: object) -> "TurnMetadata":
        version = stored.get("version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise Unreadable(f"it was written by a newer mitmcodex (format {version}). Upgrade mitmcodex")
        try:
            return msgspec.convert(stored, cls, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            raise Unreadable(f"its record of a turn is damaged ({error})") from None

    def dump(self) -> dict[str, Any]:
        """Return the facts as plain values, which mitmproxy can save."""
        plain: dict[str, Any] = msgspec.to_builtins(self, builtin_types=(bytes,))
        return plain

    @property
    def named_thread(self) -> Thread:
        return Thread(self.thread, self.thread_name, self.thread_kind, self.parent_thread, self.titled)

    def in_thread(self, thread: Thread) -> "TurnMetadata":
        return attrs.evolve(
            self, thread_name=thread.name, thread_kind=thread.kind, parent_thread=thread.parent, titled=thread.titled
        )

    @property
    def rewrites(self) -> list[Verdict]:
        """The verdicts that changed the request."""
        return [verdict for verdict in self.verdicts if verdict.action == "rewrite" and verdict.enforced]

    @property
    def has_moved(self) -> bool:
        return bool(self.moved_from) or len({attempt.account for attempt in self.attempts}) > 1

    @property
    def models(self) -> str:
        return f"{self.model} (answered by {self.answered_by})" if self.answered_by else self.model

    @property
    def accounts(self) -> str:
        tried = (attempt.account or "(client's own)" for attempt in self.attempts)
        names = dict.fromkeys(filter(None, [self.moved_from, *tried]))
        return f"account {' -> '.join(names)}" if names else ""

    @property
    def ending(self) -> str:
        message = self.error_message.partition(QUOTED_MESSAGE)[0]
        return f"{self.outcome}: {one_line(message)}" if message else self.outcome

    def summary(self, *, is_resent: bool = False) -> str:
        """The turn in one line, for the log."""
        usage, first_output = (None, None) if self.prewarm else (self.usage, self.first_output)
        parts = [
            f"thread {self.thread or '-'}",
            "prewarm" if self.prewarm else f"turn {self.number}",
            self.models or "no model",
            f"{self.new_items} new of {self.items} items",
            self.accounts,
            self.named_thread.described,
            "resent" * is_resent,
            "edited" * self.edited,
            f"tokens {usage.input} in, {usage.cached} cached, {usage.output} out" if usage else "",
            "" if first_output is None else f"first output {first_output:.2f} s",
            self.ending,
        ]
        return " | ".join(filter(None, parts))
