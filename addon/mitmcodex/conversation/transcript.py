"""Rebuild the full history that a delta frame leaves out. Live sockets and every reader of captures do it here.

A transcript holds the items up to the socket's last answered turn, and that response's id. A frame that names this id
gets those items before its own, a frame that names none replaces them, and any other is refused, unless the backend may
have stored that response: then it goes on as an incomplete turn.
"""

import attrs

from mitmcodex.conversation.turn import ANSWERED, Turn
from mitmcodex.protocol import errors, frames
from mitmcodex.protocol.codex_edits import as_sent_back
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Items, first_unanswered
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route


@attrs.define
class Budget:
    """The limits, and the bytes that all transcripts hold against them."""

    limits: Limits = attrs.field(factory=Limits)
    used: int = 0


@attrs.define
class Transcript:
    """One socket's history up to its last finished response, as the client knows it."""

    socket: str
    handshake: Headers
    target: str = Route().target
    budget: Budget = attrs.field(factory=Budget)
    is_api_key: bool = False
    response_id: str | None = None
    items: Items = attrs.field(default=(), repr=False)
    _size: int = 0
    _charged: int = 0
    """The bytes charged to the budget: `_size`, or while a turn runs, the size of its request."""
    _answered: bool = False
    _was_prewarm: bool = False
    _complete: bool = True
    _stored_parent: str | None = None
    """The response at the backend that `items` continue."""
    _route: Route = attrs.field(
        default=attrs.Factory(lambda self: Route("POST", self.target), takes_self=True), init=False
    )
    """One for all turns, since a route keeps what it has worked out."""

    def begin(self, frame: bytes) -> Turn:
        """Return the turn for a frame. A frame that cannot be served gives a turn that has already failed."""
        return self.complete(*self.read(frame))

    def read(self, frame: bytes) -> tuple[Turn, str | None]:
        """Parse a frame into a partial turn and its parent's id. This half of `begin` may run in a thread."""
        try:
            create = frames.read_create(frame, self.handshake, self._route)
        except Failure as failure:
            return self.refuse(frame, failure), None
        whole = not create.request.leans_on_stored_items(frame)
        known = frame, self.socket, create.parent is not None, whole, create.prewarm
        return Turn(create.request, *known, client_headers=self.handshake), create.parent

    def complete(self, turn: Turn, parent: str | None) -> Turn:
        try:
            return turn if turn.failure else self._rebuilt(turn, parent)
        except Failure as failure:
            refused = attrs.evolve(turn, complete=not turn.incremental)
            refused.fail(failure)
            return refused

    def refuse(self, frame: bytes, failure: Failure) -> Turn:
        request = Request(self._route, self.handshake, opaque=frame)
        return Turn(request, frame, self.socket, complete=False, failure=failure)

    def end(self, turn: Turn) -> None:
        """Add an answered turn to the history. Any other turn leaves the history as it was."""
        if turn.outcome in ANSWERED:
            output = tuple(as_sent_back(item, turn.request.turn_id) for item in turn.reply.items)
            self.response_id = turn.reply.id
            self.items = turn.request.items + output
            self._size = self._charged + _size_of(output)
            self._complete, self._stored_parent = turn.complete, turn.request.get("previous_response_id")
            self._was_prewarm = turn.prewarm
            self._answered = not turn.prewarm or (turn.incremental and self._answered)
        self._charge(self._size)

    def close(self) -> None:
        self.response_id, self.items, self._size = None, (), 0
        self._charge(0)

    def _rebuilt(self, turn: Turn, parent: str | None) -> Turn:
        follows = parent is not None and parent == self.response_id
        if parent and not follows and not self._is_stored(turn.request):
            # The delta alone would get a fluent answer to the wrong conversation.
            raise errors.unknown_parent()
        self._reserve(turn.request, self._size if follows else 0)
        if parent is None:
            return turn
        whole = attrs.evolve(turn.request, items=self.items + turn.request.items) if follows else turn.request
        if stored_parent := self._stored_parent if follows else parent:
            whole = whole.with_fields(previous_response_id=stored_parent)
        if not follows:
            return attrs.evolve(turn, request=whole, sent=whole, complete=False)
        new_from = first_unanswered(whole.items)
        if self._answered:  # whatever roles a delta's items claim, the model has not seen them
            new_from = min(new_from, len(self.items))
        complete = turn.complete and self._complete
        follows_prewarm = complete and bool(self.items) and self._was_prewarm
        return attrs.evolve(
            turn, request=whole, sent=whole, new_from=new_from, complete=complete, follows_prewarm=follows_prewarm
        )

    def _is_stored(self, request: Request) -> bool:
        """Whether the backend may have kept the parent. The API does by default, and ChatGPT's never does."""
        store = request.get("store")
        return store is True or (store is None and (self.is_api_key or request.route.on_api_path))

    def _reserve(self, delta: Request, inherited: int) -> None:
        limits = self.budget.limits
        size = inherited + _size_of(delta.items)
        if size + sum(map(len, delta.fields.values())) > limits.body:
            raise errors.too_large("the conversation", limits.body, "codex_max_body")
        if self.budget.used - self._charged + size > limits.transcripts:
            raise errors.too_large("the history of all open sockets", limits.transcripts, "codex_max_transcripts")
        self._charge(size)

    def _charge(self, size: int) -> None:
        self.budget.used += size - self._charged
        self._charged = size


def _size_of(items: Items) -> int:
    return sum(len(item.raw) + 1 for item in items)
