"""Compare what each end got with what it should have got. Each `require_` function raises `Failed` on a difference.

Only what the model or Codex reads is compared, so other ids, another encoding and added fields make no difference.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mitmcodex.conformance import items
from mitmcodex.conformance.endings import quote
from mitmcodex.conformance.player import Thread, Turn
from mitmcodex.conformance.stage import TAGS, Failed, Stage
from mitmcodex.lint.faults import IdIndex
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.jsontext import Malformed, as_list, as_object, as_text, dumps, loads
from mitmcodex.protocol.text import one_line, size_text
from mitmcodex.testing import Received, Reply
from mitmcodex.testing.replies import Json

_CONTENT_FIELDS = ("content", "output", "input", "result", "encrypted_content", "name", "call_id")


class Gist(NamedTuple):
    """What matters of an item."""

    kind: str
    """A message's role, or any other item's type."""
    content: str

    def __str__(self) -> str:
        text = one_line(TAGS.sub("", self.content[:400]), 60)
        return f'{self.kind} "{text}"' + (f" ({size_text(len(self.content))})" if len(self.content) > 1024 else "")


def gist(item: Json, field: str = "") -> Gist:
    """Return what matters of an item. `field` names one more field to compare."""
    is_message = item.get("type", "message") == "message"
    kind = as_text(item.get("role") if is_message else item.get("type")).replace("system", "developer")
    parts = [_arguments(item), *(_content(item.get(name)) for name in _CONTENT_FIELDS)]
    if kind == "web_search_call":
        parts.append(as_text(as_object(item.get("action")).get("query")))
    if field in item:
        parts.insert(0, f"[{field}: {item[field]}]")
    return Gist(kind, " ".join(filter(None, parts)))


def input_of(seen: Received) -> list[Json]:
    return [as_object(item) for item in as_list(seen.body.get("input"))]


def require_answered(turn: Turn) -> None:
    """Require that the turn completed, and that the model gave the answer."""
    if turn.ending.kind != "completed":
        again = " On its retry, with the whole history, it got " if len(turn.endings) > 1 else ""
        got = f"{turn.endings[0].what}.{again}{turn.ending.what}" if again else turn.ending.what
        refused = f" The backend refused the request: {one_line(turn.rejections[0])}" if turn.rejections else ""
        raise Failed(f"Request {turn.number} should have been answered, but Codex got {got}.{refused}")
    if not turn.seen:
        raise Failed(f"Codex got a completed response to request {turn.number}, which the backend never saw.")


def require_first_try(turn: Turn) -> None:
    if len(turn.endings) > 1:
        raise Failed(
            f"Request {turn.number} should have been answered at once, but Codex got {turn.endings[0].what}, "
            "and had to send its whole history again."
        )


async def require_delivered(stage: Stage, turn: Turn, kinds: Collection[str] = (), field: str = "") -> None:
    """Require that Codex got the model's items. `kinds` is as for `require_history`."""
    expected, got = [gist(item, field) for item in turn.produced], [gist(item, field) for item in turn.received]
    if _only(expected, kinds) != _only(got, kinds):
        expected, got = await _without_known_damage(stage, expected, got, kinds)
        if expected != got:
            raise Failed(_difference(f"In answer {turn.number}, Codex should have got", "It got", expected, got))


async def require_history(stage: Stage, turn: Turn, kinds: Collection[str] = (), field: str = "") -> None:
    """Require that the model saw the whole conversation, in every request that the turn caused.

    With `kinds`, only items of those kinds count. Without, all do, except earlier items of a kind that the proxy
    damages in a plain conversation too: the check that is named for that kind reports it.
    """
    for seen in turn.seen:
        expected, saw = _both_inputs(turn, seen, field)
        if _only(expected, kinds) == _only(saw, kinds):
            continue
        new = [gist(item, field) for item in turn.new]
        expected, saw = await _without_known_damage(stage, expected, saw, kinds, new)
        if expected != saw:
            opening = f"In request {turn.number}, the model should have seen"
            raise Failed(" ".join([_difference(opening, "It saw", expected, saw), *lint(seen)[:1]]))


def lint(seen: Received) -> list[str]:
    """Return the faults that `mitmcodex lint` finds in a request."""
    index = IdIndex()
    faults = [*index.replace(tuple(Item.of(item) for item in input_of(seen))), *index.unanswered()]
    return [TAGS.sub("", fault.message) for fault in faults]


def _both_inputs(turn: Turn, seen: Received, field: str = "") -> tuple[list[Gist], list[Gist]]:
    """Return the expected input and the real one. A proxy may move Codex's instructions, and add its own."""
    instructions = as_text(seen.body.get("instructions"))
    expected = [gist(item, field) for item in turn.expected]
    expected = [one for one in expected if not (one.kind == "developer" and one.content in instructions)]
    saw = [gist(item, field) for item in input_of(seen)]
    return expected, [one for one in saw if one.kind != "developer" or TAGS.search(one.content)]


async def _without_known_damage(
    stage: Stage, expected: list[Gist], got: list[Gist], kinds: Collection[str], new: Collection[Gist] = ()
) -> tuple[list[Gist], list[Gist]]:
    if kinds:
        return _only(expected, kinds), _only(got, kinds)
    if stage.damaged_kinds is None:
        stage.damaged_kinds = await _find_damaged_kinds(stage)
    damaged = stage.damaged_kinds
    expected, got = ([one for one in side if one.kind not in damaged or one in new] for side in (expected, got))
    return expected, got


async def _find_damaged_kinds(stage: Stage) -> set[str]:
    async with Thread(stage) as thread:
        await thread.turn([items.user("One.")], Reply(items=[items.reasoning("Counting."), items.answer("Two.")]))
        turn = await thread.turn([items.user("Three.")], Reply(items=[items.answer("Four.")]))
    inputs = [_both_inputs(turn, seen) for seen in turn.seen]
    kinds = ("user", "assistant", "reasoning")
    return {kind for kind in kinds for expected, saw in inputs if _only(expected, [kind]) != _only(saw, [kind])}


def _only(gists: list[Gist], kinds: Collection[str]) -> list[Gist]:
    return [one for one in gists if not kinds or one.kind in kinds]


def _difference(opening: str, middle: str, expected: list[Gist], got: list[Gist]) -> str:
    missing, extra = (list((Counter(a) - Counter(b)).elements()) for a, b in ((expected, got), (got, expected)))
    if len(missing) == len(extra) == 1 and missing[0].kind == extra[0].kind:
        summary = _change(missing[0].content, extra[0].content)
    else:
        found = {"Missing": missing, "Too many": extra}
        summary = " ".join(f"{name}: {_listed(gists)}." for name, gists in found.items() if gists)
    return f"{opening}: {_listed(expected)}. {middle}: {_listed(got)}. {summary or 'The order differs.'}"


def _change(was: str, now: str) -> str:
    """Quote two texts from just before their first difference."""
    differences = (index for index, pair in enumerate(zip(was, now, strict=False)) if pair[0] != pair[1])
    start = max(0, next(differences, min(len(was), len(now))) - 20)
    return f"Changed: {was[start : start + 60]!a} became {now[start : start + 60]!a}."


def _listed(gists: Sequence[Gist]) -> str:
    if len(gists) > 8:
        return f"{_listed(gists[:3])}, {len(gists) - 6} more, {_listed(gists[-3:])}"
    return ", ".join(map(str, gists)) or "no such item"


def _content(value: object) -> str:
    if isinstance(value, list):
        return " ".join(
            _content(part.get("text") or part.get("image_url") or part.get("encrypted_content"))
            for part in map(as_object, value)
        )
    return value if isinstance(value, str) else quote(value) if value else ""


def _arguments(item: Json) -> str:
    """Return a call's arguments, whatever their spacing."""
    text = _content(item.get("arguments"))
    with contextlib.suppress(Malformed):
        return dumps(loads(text.encode(errors="replace"))).decode()
    return text
