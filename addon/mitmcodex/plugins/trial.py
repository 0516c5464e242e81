"""Test a plugin without a proxy, through the pipeline that the proxy runs."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from mitmcodex.conversation.turn import Turn, Verdict
from mitmcodex.pipeline.answer import Canned
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.api import Plugin
from mitmcodex.plugins.chain import Chain
from mitmcodex.plugins.slot import Slot
from mitmcodex.plugins.views import ToolCall
from mitmcodex.protocol import events, sse
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request


@attrs.frozen
class Trial:
    denial: str | None
    """The message that Codex would show."""
    items: tuple[Item, ...]
    """The history after the plugin's rewrites."""
    body: Mapping[str, Any] = attrs.field(repr=False)
    """The whole request after them."""
    verdicts: tuple[Verdict, ...]


def try_plugin(
    plugin: Plugin,
    *history: str | Item | Mapping[str, Any],
    calls: Sequence[ToolCall] = (),
    answer: str = "Done.",
    **fields: object,
) -> Trial:
    """Run one turn in `enforce` mode. A string in `history` is a user message; keywords set the request's fields.

    The model replies with `answer` and `calls`. If the plugin fails or runs late, this raises `AssertionError`,
    so that a crash cannot pass for a denial.
    """
    turn = Turn(Request(items=tuple(map(_item, history))).with_fields(**{"model": "gpt-5.5", **fields}))
    output = [Item.message("assistant", answer), *map(_call_item, calls)]
    chain = Chain((Slot(plugin, plugin.name, "enforce", plugin.timeout, plugin.needs_history),))
    with concurrent.futures.ThreadPoolExecutor(1) as executor:  # the caller may be inside an event loop
        executor.submit(asyncio.run, _run(chain, turn, output)).result()
    for verdict in turn.verdicts:
        if verdict.action == "error":
            raise AssertionError(f"{verdict.plugin} failed on the {verdict.phase}: {verdict.reason}")
    if turn.outcome == "failed":
        raise AssertionError(f"the turn failed: {turn.failure}")
    denial = turn.failure.message if turn.failure else None
    return Trial(denial, turn.sent.items, Item(turn.sent.body).json(), turn.verdicts)


async def _run(chain: Chain, turn: Turn, output: list[Item]) -> None:
    created, completed = events.empty_response("resp_trial")
    stream = [created, *(events.item_done(index, item.raw) for index, item in enumerate(output)), completed]
    async with contextlib.aclosing(chain):
        await Pipeline(Canned(200, {}, sse.encode(stream)), chain).run(turn, Credentials(), CancelScope(), None, None)


def _item(entry: str | Item | Mapping[str, Any]) -> Item:
    if isinstance(entry, str):
        return Item.message("user", entry)
    return entry if isinstance(entry, Item) else Item.of(entry)


def _call_item(call: ToolCall) -> Item:
    return Item.of({"type": "function_call", **attrs.asdict(call)})
