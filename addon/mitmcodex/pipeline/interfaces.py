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
        """Output is about to start, and `turn.reply.headers` is set."""

    async def send(self, batch: list[Event]) -> list[Event]:
        """Return the events as the client got them: an addon may have changed or dropped some."""

    async def end(self, turn: Turn, ending: Failure | Event) -> None: ...


class Screening(Protocol):
    """Step 2, for one turn. Each method notes its verdicts on the turn, and raises `Denied` to deny it."""

    holds_events: bool
    """Whether `events` must see the stream. While False, streaming costs nothing."""

    async def request(self) -> None:
        """May rewrite the turn. Called for every route, siblings included. A prewarm is judged with the next turn."""

    async def events(self, batch: list[Event]) -> list[Event]:
        """Return those that may reach the client now. The last call has `turn.reply.terminal` set, and lacks it."""

    async def response(self) -> None:
        """The response has ended, and the client does not have its ending yet."""

    async def ended(self) -> None:
        """Called however the turn went. It is too late to deny it."""

    async def conceal(self) -> None:
        """Called last, for every route and for prewarms. After it, `turn.kept` has all that a record may have."""


class Plugins(Protocol):
    def screen(self, turn: Turn) -> Screening: ...


class Watcher(Protocol):
    """Step 3. In mitmproxy it is the turn's flow."""

    async def started(self) -> None:
        """The request is rebuilt, and no plugin has seen it."""

    async def review(self) -> "Detour | None":
        """The plugins are done. It may rewrite the turn, or send it elsewhere."""

    async def answering(self) -> None:
        """Output is about to start."""

    async def ended(self) -> None:
        """The outcome is known, and the client does not have it yet. It may still fail the turn."""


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
    """Other steps 4 and 5, for one turn. The client's credentials do not go there."""

    upstream: Upstream
    payer: Payer | None
