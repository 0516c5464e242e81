"""Tell which prompt a turn works for.

A prompt is a message that the user typed, with all that follows from it: the thread's turns up to the next such
message, and those of its subagents. Codex gives a subagent's turns the `root_turn_id` of the turn that started it.
Other clients name no turns, so their requests are followed by the calls that they answer.
"""

import uuid
from collections.abc import Hashable, Iterator, Sequence

import attrs
from cachetools import LRUCache

from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol.items import Item, is_typed, typed_text
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.request import Request

_REMEMBERED = 16384
_SUMMARY = b'"Another language model started to solve this problem'
"""How the summary opens when Codex compacts by itself. It stands in the user's role, after the user's old messages."""


@attrs.frozen
class Place:
    """Where a turn stands among the prompts."""

    prompt: str = ""
    starts_prompt: bool = False


@attrs.define(eq=False)
class _Prompt:
    id: str = attrs.field(factory=lambda: uuid.uuid4().hex)
    turn_id: str = ""
    """Codex's id of the turn that started it."""
    message: int | None = None
    """Identifies the typed message. None while only the compaction ahead of that message has come."""
    denied_turn: str = ""
    """Codex's id of the main thread's last turn, if that was denied."""


@attrs.define(eq=False, repr=False)
class PromptBook:
    """Remembers the latest prompts by hashes of what leads to them: threads, Codex's turns, calls and responses."""

    _prompts: LRUCache[int, _Prompt] = attrs.field(factory=lambda: LRUCache(_REMEMBERED))

    def place(self, turn: Turn) -> Place:
        request = turn.request
        if turn.resent:
            return Place(_Prompt().id, starts_prompt=True)
        if turn.prewarm or not request.route.is_turn:
            known = self._find(("thread", request.thread))
            return Place(known.id if known else "")
        if parent := parent_of(request):
            prompt, starts = self._of_subagent(request, parent)
        elif request.turn_id:
            prompt, starts = self._of_codex(request, turn.new_from)
        else:
            prompt, starts = self._of_other_client(request, turn.new_from)
        self._keep(prompt, ("turn", request.turn_id), ("thread", request.thread))
        return Place(prompt.id, starts)

    def note_reply(self, turn: Turn, place: Place) -> None:
        """Remember how a turn of Codex's ended, or the ids by which another client will refer to this reply."""
        request = turn.request
        if turn.resent or not place.prompt:
            return
        if request.turn_id:
            if not parent_of(request) and (prompt := self._find(("turn", request.turn_id))):
                prompt.denied_turn = request.turn_id if turn.outcome == "denied" else ""
        else:
            calls = (("call", item.call_id) for item in turn.reply.items if item.is_tool_call)
            self._keep(_Prompt(place.prompt), ("response", turn.reply.id), *calls)

    def _of_codex(self, request: Request, new_from: int) -> tuple[_Prompt, bool]:
        current, message = self._find(("turn", request.turn_id)), _new_message(request.items, new_from)
        if message is not None:
            is_awaited = current and current.turn_id == request.turn_id and current.message in (None, message)
            prompt = current if current and is_awaited else _Prompt(turn_id=request.turn_id)
            prompt.message = message
            return prompt, True
        last = current or self._find(("thread", request.thread))
        if _fact(request, "turn_trigger") == "goal":
            if last is None or (last.turn_id != request.turn_id and _is_goal_renewed(request, new_from, last)):
                return _Prompt(turn_id=request.turn_id, message=0), True
        elif _fact(request, "request_kind") == "compaction" and (current is None or current.message is None):
            return current or _Prompt(turn_id=request.turn_id), True  # `/compact`, or the step ahead of a message
        return last or _Prompt(message=0), False  # so a turn that Codex starts by itself renews nothing

    def _of_subagent(self, request: Request, parent: str) -> tuple[_Prompt, bool]:
        root = _fact(request, "root_turn_id")
        known = self._find(("turn", root), ("turn", _fact(request, "parent_turn_id")), ("turn", request.turn_id))
        is_asked_by_user = bool(root) or request.headers.get("x-openai-subagent") == "review"
        if known is None and (request.is_guardian or not is_asked_by_user):
            known = self._find(("thread", parent), ("thread", request.session))
        prompt = known or _Prompt()
        self._keep(prompt, ("turn", root))
        return prompt, known is None

    def _of_other_client(self, request: Request, new_from: int) -> tuple[_Prompt, bool]:
        starts = _new_message(request.items, new_from) is not None
        message = "message", "" if request.thread else _last_typed(request.items)  # this outlasts a compaction
        prompt = (None if starts else self._find(*_links(request, new_from), message)) or _Prompt()
        self._keep(prompt, message)
        return prompt, starts

    def _find(self, *keys: tuple[str, Hashable]) -> _Prompt | None:
        return next(filter(None, (self._prompts.get(hash(key)) for key in keys if key[1])), None)

    def _keep(self, prompt: _Prompt, *keys: tuple[str, Hashable]) -> None:
        self._prompts.update({hash(key): prompt for key in keys if key[1]})


def parent_of(request: Request) -> str:
    """Return the thread that started this one as its subagent or its review, or "". A fork has none."""
    return _fact(request, "parent_thread_id") or request.headers.get("x-codex-parent-thread-id", "")


def _is_goal_renewed(request: Request, new_from: int, last: _Prompt) -> bool:
    """Whether the user has just set or resumed the goal.

    A new objective comes as an output without a call. A denial blocks a goal, so only the user can have resumed it.
    """
    is_set = any(item.is_tool_output and not item.call_id for item in request.items[new_from:])
    return is_set or last.denied_turn not in ("", request.turn_id)


def _fact(request: Request, name: str) -> str:
    return as_text(request.turn_metadata.get(name)) or as_text(request.client_metadata.get(name))


def _new_message(items: Sequence[Item], new_from: int) -> int | None:
    """Identify the last typed message that the model has not answered, or return None if there is none."""
    for index in reversed(range(new_from, len(items))):
        if items[index].role == "user" and _SUMMARY in items[index].raw:
            return None
        if is_typed(items[index]):
            return hash((index, typed_text(items[index])))
    return None


def _last_typed(items: Sequence[Item]) -> str:
    return next((typed_text(item) for item in reversed(items) if is_typed(item) and _SUMMARY not in item.raw), "")


def _links(request: Request, new_from: int) -> Iterator[tuple[str, Hashable]]:
    """Yield what may tie a request to an earlier one, the surest first."""
    yield from (("call", item.call_id) for item in request.items[new_from:] if item.is_tool_output)
    yield "response", as_text(request.get("previous_response_id"))
    yield "thread", request.thread
