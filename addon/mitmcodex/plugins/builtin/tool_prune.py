"""tool-prune: take named tools out of the request, wherever it lists them."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from mitmcodex.conversation.sameness import canonical
from mitmcodex.plugins.api import Plugin, PluginError, Rewrite
from mitmcodex.plugins.memo import Memo
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import TOOL_LISTS, Item, tool_name
from mitmcodex.protocol.jsontext import as_list, as_object


@attrs.frozen
class _Pruned:
    item: Item
    tools: bytes | None
    """The list that is left, if any."""
    names: list[str]
    saved: int


class ToolPrune(Plugin):
    keeps_originals = True

    def __init__(self, remove: Sequence[str]) -> None:
        if not remove:
            raise PluginError('remove is empty. Name some tools, as in remove = ["web_search"].')
        self._remove = frozenset(remove)
        self._memo = _new_memo()

    async def on_request(self, turn: TurnView) -> Rewrite | None:
        choice = as_object(turn.field("tool_choice"))
        forced = {tool_name(as_object(tool)) for tool in [choice, *as_list(choice.get("tools"))] if tool}
        memo, prune = _new_memo() if forced else self._memo, functools.partial(self._prune_item, forced)
        top_level = Item(b'{"type":"additional_tools","tools":%b}' % turn.fields.get("tools", b"[]"))
        in_field, in_items = await memo.map([top_level], prune), await memo.map(turn.items, prune)
        if not (results := [pruned for _, pruned in in_field + in_items]):
            return None
        fields = {"tools": in_field[0][1].tools} if in_field else {}
        if in_field and fields["tools"] is None:
            fields["tool_choice"] = None
        names = ", ".join(dict.fromkeys(name for pruned in results for name in pruned.names))
        return Rewrite(
            f"saved {sum(pruned.saved for pruned in results)} bytes by removing {names}",
            # An emptied search result stays, since it answers a call.
            items={i: p.item if p.tools or p.item.is_tool_output else [] for i, p in in_items},
            fields=fields,
        )

    async def _prune_item(self, forced: set[str], item: Item) -> _Pruned | None:
        if b'"tools"' not in item.raw or item.type not in TOOL_LISTS:
            return None
        data, removed = item.json(), list[str]()
        kept = self._prune(as_list(data.get("tools")), "", forced, removed)
        if not removed:
            return None
        tools = jsontext.dumps(kept)
        saved = len(jsontext.dumps(data["tools"])) - len(tools)
        return _Pruned(canonical({**data, "tools": kept}), tools if kept else None, removed, saved)

    def _prune(self, tools: list[Any], namespace: str, forced: set[str], removed: list[str]) -> list[Any]:
        kept = []
        for tool in tools:
            name = tool_name(as_object(tool))
            path = f"{namespace}.{name}" if namespace else name
            if as_object(tool).get("type") == "namespace" and (members := as_list(tool.get("tools"))):
                if left := self._prune(members, path, forced, removed):
                    kept.append({**tool, "tools": left})
            elif name in forced or self._remove.isdisjoint((name, path, namespace)):
                kept.append(tool)
            else:
                removed.append(path)
        return kept


def _new_memo() -> Memo[_Pruned]:
    return Memo(lambda pruned: 2 * len(pruned.item.raw))
