"""opa: ask an Open Policy Agent server. The input is that of Cortex's OPA plugin, with more keys."""

from typing import Any

import attrs
import httpx
from cachetools import LRUCache, cached

from mitmcodex.actions.action import Action
from mitmcodex.plugins.api import Deny, Plugin, PluginError
from mitmcodex.plugins.builtin.remote import Remote, bearer_from, http_url
from mitmcodex.plugins.views import Tool, ToolCall, TurnView
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.limits import MB

_EXAMPLE = "http://127.0.0.1:8181/v1/data/codex/request"


class Opa(Plugin):
    needs_history = True
    keeps_originals = True

    def __init__(
        self,
        url: str | None = None,
        tool_call_url: str | None = None,
        tool_details: bool = False,
        token_env: str | None = None,
    ) -> None:
        settings = {"on_request": ("url", url), "on_tool_call": ("tool_call_url", tool_call_url)}
        self._urls = {hook: _data_url(setting, text) for hook, (setting, text) in settings.items() if text is not None}
        if not self._urls:
            raise PluginError("it has no URL. Set codex_opa_url, or url or tool_call_url under [opa].")
        self._tool_details = tool_details
        self._server = Remote("OPA", bearer_from(token_env, "token_env"))

    def uses(self, hook: str) -> bool:
        return hook in self._urls

    async def on_request(self, turn: TurnView) -> Deny | None:
        return await self._ask(self._urls["on_request"], self._input(turn))

    async def on_tool_call(self, turn: TurnView, call: ToolCall) -> Deny | None:
        document = self._input(turn)
        document["inference"]["tool_calls"] = [_call(call)]
        document["response"] = {"status_code": 200, "headers": {}}
        return await self._ask(self._urls["on_tool_call"], document)

    async def aclose(self) -> None:
        await self._server.aclose()

    async def _ask(self, url: httpx.URL, document: dict[str, Any]) -> Deny | None:
        answer = await self._server.post(url, {"input": document})
        if "result" not in answer:  # which is also what a misspelt path gives
            raise PluginError(f"OPA has no result for {url.path}. Check the path, and that the rule has a default")
        result = answer["result"]
        decision = result if isinstance(result, dict) else {"allow": result}
        if decision.get("allow") is True:
            return None
        if decision.get("allow") is False or as_text(decision.get("reason")):
            rule = as_text(decision.get("rule")) or url.path.rpartition("/v1/data/")[2]
            return Deny(as_text(decision.get("reason")) or "policy denied", rule=rule)
        raise PluginError(f"OPA's result for {url.path} is neither a bool nor an object with a bool `allow`")

    def _input(self, turn: TurnView) -> dict[str, Any]:
        inference = {
            "model": turn.model,
            "stream": turn.field("stream") is True,
            "messages": [{"role": message.role, "content": message.text} for message in turn.messages],
            # Cortex has none of the keys from here on. What it has keeps its meaning.
            "new_messages_from": sum(not message.is_new for message in turn.messages),
            "earlier_tool_calls": [_call(call) for call in turn.tool_calls],
            "tool_outputs": [
                {"id": output.call_id, "name": output.name, "content": output.text, "new": output.is_new}
                for output in turn.tool_outputs
            ],
            "incremental": turn.incremental,
            "complete": turn.complete,
        }
        optional = {
            "max_tokens": turn.field("max_output_tokens"),
            "tools": [_details(tool) if self._tool_details else tool.name for tool in turn.tools],
            "instructions": turn.field("instructions"),
        }
        return {
            "direction": "outbound",
            "method": "POST",
            "path": turn.path,
            "host": "api.openai.com" if turn.path.startswith("/v1/") else "chatgpt.com",
            "headers": dict(turn.headers),
            "inference": inference | {key: value for key, value in optional.items() if value},
        }


def _data_url(setting: str, text: str) -> httpx.URL:
    url = http_url(setting, text, _EXAMPLE)
    if "/v1/data/" not in url.path:
        raise PluginError(f"{setting} does not name a rule or a package. Give a data URL such as {_EXAMPLE}.")
    return url


@cached(LRUCache(32 * MB, getsizeof=lambda call: 1000 + 4 * len(call["arguments"])))  # each turn has all earlier calls
def _call(call: ToolCall) -> dict[str, Any]:
    actions = list(map(_action, call.actions))
    return {"id": call.call_id, "name": call.name, "arguments": call.arguments, "actions": actions}


def _action(action: Action) -> dict[str, Any]:
    programs = [attrs.asdict(program) | {"subcommand": program.subcommand} for program in action.programs]
    names = ("kind", "tool", "text", "folder", "files", "is_literal", "is_computed")
    return {name: getattr(action, name) for name in names} | {"programs": programs}


def _details(tool: Tool) -> dict[str, Any]:
    parameters = {"parameters": tool.definition["parameters"]} if "parameters" in tool.definition else {}
    return {"name": tool.name, "description": as_text(tool.definition.get("description")), **parameters}
