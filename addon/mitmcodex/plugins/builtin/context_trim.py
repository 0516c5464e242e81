"""context-trim: shorten tool outputs that are very long, or that the conversation already holds.

What becomes of an output depends only on it and on what came before it, so later turns repeat the same bytes.
"""

import hashlib
from typing import Annotated

import attrs
import msgspec

from mitmcodex.actions.outputs import preamble_length
from mitmcodex.conversation.sameness import canonical
from mitmcodex.plugins.api import Plugin, Rewrite
from mitmcodex.plugins.memo import Memo
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.jsontext import as_object
from mitmcodex.protocol.text import counted


@attrs.define
class _Output:
    digest: bytes | None
    """Of the text after the preamble. None if that is too short to be worth a pointer."""
    call_id: str
    collapsed: Item | None
    pointer: tuple[str, Item] | None = None
    """The call that it last pointed at, and the item that says so."""


class ContextTrim(Plugin):
    timeout = 30.0
    keeps_originals = True

    def __init__(
        self,
        max_chars: Annotated[int, msgspec.Meta(ge=200)] = 8000,
        head_lines: Annotated[int, msgspec.Meta(ge=0)] = 20,
        tail_lines: Annotated[int, msgspec.Meta(ge=0)] = 20,
        min_repeat_chars: Annotated[int, msgspec.Meta(ge=200)] = 400,
    ) -> None:
        self._max_chars, self._min_repeat_chars = max_chars, min_repeat_chars
        self._head_lines, self._tail_lines = head_lines, tail_lines
        self._memo: Memo[_Output] = Memo(lambda output: 1000 + (len(output.collapsed.raw) if output.collapsed else 0))

    async def on_request(self, turn: TurnView) -> Rewrite | None:
        items, first_with, trimmed = turn.items, dict[bytes, _Output](), dict[int, Item]()
        for index, output in await self._memo.map(items, self._study):
            if output.digest and (first := first_with.setdefault(output.digest, output)) is not output:
                trimmed[index] = _pointer(items[index], output, first.call_id)
            elif output.collapsed:
                trimmed[index] = output.collapsed
        if not trimmed:
            return None
        saved = sum(len(items[index].raw) - len(item.raw) for index, item in trimmed.items())
        reason = f"saved {saved} bytes by shortening {counted(len(trimmed), 'tool output')}"
        return Rewrite(reason, items=trimmed, rule=reason)

    async def _study(self, item: Item) -> _Output | None:
        if not item.is_tool_output or not _is_all_text(item):
            return None
        preamble, text = _split(item)
        is_worth_a_pointer = len(text) >= self._min_repeat_chars and item.call_id
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest() if is_worth_a_pointer else None
        short = self._collapse(text) if len(text) > self._max_chars else text
        collapsed = _with_text(item, preamble + short) if len(short) < len(text) else None
        return _Output(digest, item.call_id, collapsed) if digest or collapsed else None

    def _collapse(self, text: str) -> str:
        """Keep a text's first and last lines, each end within half of the limit."""
        half = self._max_chars // 2
        head = "\n".join(text[:half].split("\n")[: self._head_lines])
        lines = text[-half:].removesuffix("\n").split("\n")
        tail = "\n".join(lines[max(0, len(lines) - self._tail_lines) :])
        left_out = len(text) - len(head) - len(tail)
        return f"{head}\n[{left_out} characters were left out here. To see them, ask for a smaller part.]\n{tail}"


def _is_all_text(item: Item) -> bool:
    output = item.json().get("output")
    if isinstance(output, list):
        return all(as_object(part).get("type") == "input_text" for part in output)
    return isinstance(output, str)


def _split(item: Item) -> tuple[str, str]:
    """Split off Codex's preamble. It differs on every run, and is always kept."""
    end = preamble_length(text := item.text)
    return text[:end], text[end:]


def _pointer(item: Item, output: _Output, call_id: str) -> Item:
    if output.pointer is None or output.pointer[0] != call_id:
        preamble, text = _split(item)
        note = f"[The same as the output of the earlier call {call_id}, which starts: {text[:60]!r}]"
        output.pointer = call_id, _with_text(item, preamble + note)
    return output.pointer[1]


def _with_text(item: Item, text: str) -> Item:
    data = item.json()
    output = text if isinstance(data["output"], str) else [{"type": "input_text", "text": text}]
    return canonical({**data, "output": output})
