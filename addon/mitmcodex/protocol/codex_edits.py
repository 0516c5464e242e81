"""How Codex edits the model's items before it sends them back. A rebuilt history has to do the same."""

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import PASSTHROUGH, Item


def as_sent_back(item: Item, turn_id: str) -> Item:
    """Return an output item as the client would send it back. With a `turn_id`, the client is taken for Codex."""
    if not item.type:
        return item
    fields = jsontext.members(item.raw)
    if item.type == "reasoning":
        fields.pop("status", None)
    if turn_id:
        _edit_like_codex(item, fields, turn_id)
    return Item(jsontext.join_members(fields))


def _edit_like_codex(item: Item, fields: dict[str, bytes], turn_id: str) -> None:
    prefix, _, rest = item.id.partition("_")
    if not (prefix and rest):
        fields.pop("id", None)
    passthrough = jsontext.peek(fields.get(PASSTHROUGH))
    if item.type != "compaction" and not passthrough.get("turn_id"):
        passthrough["turn_id"] = turn_id
    if item.type == "message":
        if fields.get("phase") == b"null":
            del fields["phase"]
        parts = jsontext.as_list(jsontext.loads(fields.get("content", b"[]")))
        passthrough.setdefault("content_item_kinds", ["unknown"] * len(parts))
    elif item.type == "reasoning":
        fields.setdefault("encrypted_content", b"null")
        if jsontext.loads(fields.setdefault("content", b"null")) == []:
            del fields["content"]
    elif item.type == "web_search_call" and (action := jsontext.peek(fields.get("action"))):
        action.pop("sources", None)
        fields["action"] = jsontext.dumps(action)
    if passthrough:
        fields[PASSTHROUGH] = jsontext.dumps(passthrough)
