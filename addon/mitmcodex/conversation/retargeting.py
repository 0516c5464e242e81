"""Make a request that the user has changed agree with itself again.

Codex says the model in five places, and gives its newer ("lite") models another form of request: their tools are
items, and a header announces that. A change to `model` alone would send the old model's headers with the new name.
"""

import json
import re

import attrs

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.headers import LITE, ROUTING_HINT, TURN_METADATA, TURN_STATE
from mitmcodex.protocol.items import Item, tool_name, tools_in
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.request import Request

# As in Codex's own list of models. Any model takes the classic form, so a name that is not Codex's gets that.
_TAKES_LITE = re.compile(r"gpt-(?![34]|5(?!\.[6-9])|oss)|codex-auto-review").match
_TOOLS, _UPDATE = "additional_tools", "configuration_update"


def effort_of(request: Request) -> str:
    """Return the reasoning effort. For a lite model, the latest update item overrides the field."""
    updates = (item.json().get("reasoning") for item in reversed(request.items) if _is_update(item))
    efforts = (as_text(as_object(reasoning).get("effort")) for reasoning in (*updates, request.get("reasoning")))
    return next(filter(None, efforts), "")


def with_effort(request: Request, effort: str) -> Request:
    changed = request.with_fields(reasoning=as_object(request.get("reasoning")) | {"effort": effort})
    return attrs.evolve(changed, items=tuple(item for item in request.items if not _is_update(item)))


def retargeted(edited: Request, before: Request) -> Request:
    """Return `edited` as Codex would have sent it for its new model, tier or effort."""
    if edited.routing_hint != before.routing_hint:
        edited = edited.without_header(ROUTING_HINT).without_header(TURN_STATE)  # the hint is made on the way out
    if edited.model != before.model and LITE in edited.headers and not _TAKES_LITE(edited.model):
        edited = _classic(edited)
    if edited.model != before.model or effort_of(edited) != effort_of(before):
        edited = _with_true_metadata(edited)
    return edited


def with_lite_header(request: Request) -> Request:
    """Add the header that a lite request needs, for a capture that did not keep its headers."""
    is_lite = any(item.type == _TOOLS for item in request.items)
    return request.with_headers({**request.headers, LITE: "true"}) if is_lite else request


def _is_update(item: Item) -> bool:
    return item.type == _UPDATE


def _classic(request: Request) -> Request:
    lists = [item.json().get("tools") for item in request.items if item.type == _TOOLS]
    latest = {(space, tool_name(tool)): tool for listed in lists for space, tool in tools_in(listed)}
    spaces = {tool_name(as_object(tool)): tool for listed in lists for tool in jsontext.as_list(listed)}
    tools = [tool for (space, _), tool in latest.items() if space in ("", "functions")]
    for name in dict.fromkeys(space for space, _ in latest if space not in ("", "functions")):
        inside = [tool for (space, _), tool in latest.items() if space == name]
        tools.append(as_object(spaces.get(name)) | {"type": "namespace", "name": name, "tools": inside})
    if effort := effort_of(request):
        request = with_effort(request, effort)
        reasoning = {key: value for key, value in request.get("reasoning").items() if key != "context"}
        request = request.with_fields(reasoning=reasoning)
    if tools:
        request = request.with_fields(tools=[*jsontext.as_list(request.get("tools")), *tools])
    items = tuple(item for item in request.items if item.type != _TOOLS)
    return attrs.evolve(request, items=items).without_header(LITE)


def _with_true_metadata(request: Request) -> Request:
    def mended(encoded: object) -> str:
        facts = jsontext.peek(as_text(encoded).encode(errors="replace"))
        true = {"model": request.model, "reasoning_effort": effort_of(request)}
        stale = {key: value for key, value in true.items() if key in facts}
        return json.dumps(facts | stale, separators=(",", ":")) if stale else as_text(encoded)

    if encoded := as_text(request.client_metadata.get(TURN_METADATA)):
        request = request.with_fields(client_metadata=request.client_metadata | {TURN_METADATA: mended(encoded)})
    if TURN_METADATA in request.headers:
        request = request.with_headers({**request.headers, TURN_METADATA: mended(request.headers[TURN_METADATA])})
    return request
