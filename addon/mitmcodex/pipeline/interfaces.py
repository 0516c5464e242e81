"""The roles around a turn. The pipeline knows no more of them than this."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.request import Request

type Send[T] = Callable[[Request, Credentials], Awaitable[T]]


class Client(Protocol):
    """Gets the response: a socket or an HTTP response."""

    async def begin(self, turn: Turn) -> None:
        """Called when output is about to start, with `turn.reply.headers` set."""

    async def send(self, batch: list[Event]) -> list[Event]:
        """Send events, and return them as the client got them: an addon may have changed or dropped some."""

    async def end(self, turn: Turn, ending: Failure | Event) -> None: ...


class Screening(Protocol):
    """Step 2, for one turn. Each method notes its verdicts on the turn, and raises `Denied` to deny it."""

    holds_events: bool
    """Whether `events` must see the stream. While False, streaming costs nothing."""

    async def request(self) -> None:
        """Judge and perhaps rewrite the request, on any route. A prewarm is judged with the next turn."""

    async def events(self, batch: list[Event]) -> list[Event]:
        """Return the events that may reach the client now. The ending is never in `batch`: see `reply.terminal`."""

    async def response(self) -> None:
        """Judge the response, which has ended. The client does not have its ending yet."""

    async def ended(self) -> None:
        """Called however the turn went. It is too late to deny it."""

    async def conceal(self) -> None:
        """Take guarded text out of `turn.kept`, from which records are made. Called last, for every request."""


class Plugins(Protocol):
    def screen(self, turn: Turn) -> Screening: ...


class Watcher(Protocol):
    """Step 3: shows the turn to other addons and the user. In mitmproxy it is the turn's flow."""

    async def started(self) -> None:
        """Called when the request is rebuilt, before any plugin sees it."""

    async def review(self) -> "Detour | None":
        """Called after the plugins. It may rewrite the turn, or return a detour for it."""

    async def answering(self) -> None:
        """Called when output is about to start."""

    async def ended(self) -> None:
        """Called when the outcome is known, before the client has it. It may still fail the turn."""


class Payer(Protocol):
    """Step 4: it gives `send` the request and credentials, as often as it takes, and notes each attempt."""

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer: ...

    async def fetch(self, turn: Turn, own: Credentials, send: Send[Download]) -> Download: ...

    def learn(self, turn: Turn) -> None:
        """Take in a turn that has ended. It may put another failure in the place of the backend's."""


class Upstream(Protocol):
    """Step 5. Both methods raise `Failure`, and so does reading what they return."""

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        """Start a response. An error status is a `Failure`."""

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        """Call a sibling route. An error status is a response like any other."""


class Detour(NamedTuple):
    """Another upstream and payer for one turn. The client's credentials do not go there."""

    upstream: Upstream
    payer: Payer | None
