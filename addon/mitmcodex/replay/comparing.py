"""What came of a turn, and how one such result differs from another."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

import attrs

from mitmcodex.conversation.turn import Outcome, Verdict
from mitmcodex.display.diff import Diff, text_diff
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line
from mitmcodex.secrets.patterns import masked

_DEEDS = {"deny": "denied", "rewrite": "rewritten", "error": "broken"}
_VERBS = {"added": "added", "removed": "lost", "changed": "changed", "moved": "moved"}
_CACHED_ITEMS = 32768
"""Every turn repeats the items before it, and with them their differences."""


@attrs.frozen(repr=False)
class Result:
    request: Request
    """What went upstream, or would have."""
    outcome: Outcome
    verdicts: tuple[Verdict, ...]
    """Only those that deny, rewrite or fail. A new plugin that allows everything changes nothing."""
    error: str = ""


def notable(verdicts: Iterable[Verdict]) -> tuple[Verdict, ...]:
    return tuple(verdict for verdict in verdicts if verdict.action in _DEEDS)


def ending_changes(old: Result, new: Result) -> list[str]:
    """List changed verdicts, or else a changed outcome. Reasons are not compared: they may quote a time."""
    notes = [f"now {_ruling(verdict)}" for verdict in _beyond(new.verdicts, old.verdicts)]
    notes += [f"no longer {_ruling(verdict)}" for verdict in _beyond(old.verdicts, new.verdicts)]
    if not notes and old.outcome != new.outcome and new.request.route.is_turn:
        notes.append(one_line(masked(f"was {old.outcome}, now {new.outcome}. {new.error}")))
    return notes


def request_changes(old: Request, new: Request) -> list[str]:
    """Return one line for each header, field and item that differs."""
    diff = Diff.between(old, new, exact=True)
    notes = [f"{_VERBS[kind]} header {one_line(name)}" for name, kind in sorted(diff.headers.items())]
    notes += ["changed body"] * (old.opaque != new.opaque)
    notes += [f"{_VERBS[kind]} field {one_line(name)}" for name, kind in sorted(diff.fields.items())]
    return notes + [f"{_VERBS[change.kind]} {_described(change.item)}" for change in diff.items]


def request_diff(old: Request, new: Request, names: tuple[str, str]) -> str:
    return text_diff(masked("\n".join(_lines(old))), masked("\n".join(_lines(new))), names, limit=60)


def _beyond(these: tuple[Verdict, ...], those: tuple[Verdict, ...]) -> Iterator[Verdict]:
    left = Counter(attrs.evolve(verdict, reason="") for verdict in those)
    for verdict in these:
        left[key := attrs.evolve(verdict, reason="")] -= 1
        if left[key] < 0:
            yield verdict


def _ruling(verdict: Verdict) -> str:
    where = verdict.phase.replace("_", " ") + ("" if verdict.enforced else ", only observed")
    return one_line(masked(f"{_DEEDS[verdict.action]} by {verdict.plugin} ({where}): {verdict.reason}".rstrip(": ")))


@lru_cache(maxsize=_CACHED_ITEMS)
def _described(item: Item) -> str:
    if item.is_tool_call or item.is_tool_output:
        label = f"tool {'call' if item.is_tool_call else 'output'} {item.call_id} {item.name}".rstrip()
    else:
        kind = "answer" if item.role == "assistant" else f"{item.role} {item.type}".strip() or "item"
        label = f"{kind} {item.id}".rstrip()
    text = masked(item.text)
    return one_line(f"{label}: {text}" if text else label, 140)


def _lines(request: Request) -> Iterator[str]:
    yield from (f"header {name}: {value}" for name, value in sorted(request.headers.items()))
    for name, value in sorted(request.fields.items()):
        yield from _leaves(name, jsontext.loads(value))
    for item in request.items:
        yield f"item {item.type or '?'}"
        yield from (f"  {line}" for line in _leaves("", jsontext.loads(item.raw)) if not line.startswith("type: "))


def _leaves(path: str, value: object) -> Iterator[str]:
    """Yield a line for each value, and for each line of a text. Places in a list are left out, since they shift."""
    if isinstance(value, dict) and value:
        for name in sorted(value):
            yield from _leaves(f"{path}.{name}".lstrip("."), value[name])
    elif isinstance(value, list) and value:
        for element in value:
            yield from _leaves(f"{path}[]", element)
    elif isinstance(value, str):
        yield from (f"{path}: {line}" for line in value.split("\n"))
    else:
        yield f"{path} = {json.dumps(value)}"
