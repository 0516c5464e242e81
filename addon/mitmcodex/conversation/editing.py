"""Change the text in an item, and nothing that the backend checks."""

from collections.abc import Callable
from typing import Any

from mitmcodex.conversation.sameness import canonical
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import PASSTHROUGH, Item

type Edit = Callable[[str], str]

_STRUCTURE = frozenset(
    {
        "id",
        "type",
        "role",
        "name",
        "namespace",
        "status",
        "phase",
        "model",
        "detail",
        "author",
        "recipient",
        "execution",
    }
)
# Below these, a key called `name` or `ref_id` says nothing about its value. A search's `ref_id` may be a URL.
_FREE_FORM = frozenset({"commands", "env", "metadata", "tool_result_metadata", "variables"})
_OPAQUE = frozenset({"b64_json", "input_audio"})
# Codex's record of the calls that a script made, with the arguments that it computed.
_NESTED_CALLS = "executed_tool_calls"
_MAYBE_DATA_URL = frozenset({"image_url", "audio_url", "file_data", "image", "images", "url"})


def edit_text(item: Item, edit: Edit) -> Item:
    """Apply `edit` to every text in the item. Ids, names, media and sealed content are left alone.

    Returns the same item if nothing changed.
    """
    data = jsontext.loads(item.raw)
    edited = edit_value(data, edit)
    return item if edited == data else canonical(edited)


def texts_in(item: Item) -> list[str]:
    """Return the texts that `edit_text` would edit."""
    texts: list[str] = []

    def note(text: str) -> str:
        texts.append(text)
        return text

    edit_value(jsontext.loads(item.raw), note)
    return texts


def edit_value(value: Any, edit: Edit, key: str = "", is_free: bool = False) -> Any:
    """Apply `edit` to every text in the decoded value of the field `key`."""
    if key in _OPAQUE or key.startswith("encrypted_"):
        return value
    if key == "arguments":
        return _edit_arguments(value, edit)
    if key == PASSTHROUGH:
        has_calls = _NESTED_CALLS in jsontext.as_object(value)
        return {**value, _NESTED_CALLS: edit_value(value[_NESTED_CALLS], edit)} if has_calls else value
    is_free = is_free or key in _FREE_FORM
    if isinstance(value, str):
        is_media = key in _MAYBE_DATA_URL and value.startswith("data:")
        is_structure = not is_free and (key in _STRUCTURE or key.endswith("_id"))
        return value if is_media or is_structure else edit(value)
    if isinstance(value, list):
        return [edit_value(element, edit, key, is_free) for element in value]
    if isinstance(value, dict):
        image = "result" if value.get("type") == "image_generation_call" else None
        return {
            name: member if name == image else edit_value(member, edit, name, is_free) for name, member in value.items()
        }
    return value


def _edit_arguments(arguments: object, edit: Edit) -> object:
    """Edit the texts in a call's arguments. If those are JSON inside a string, they stay JSON."""
    decoded = jsontext.peek(jsontext.as_text(arguments).encode(errors="surrogatepass"))
    edited = jsontext.map_strings(decoded or arguments, lambda text, _: edit(text))
    if not decoded:
        return edited
    return arguments if edited == decoded else jsontext.dumps(edited).decode()
