"""The advice that follows a denied request: how to get the denied text out of Codex's thread."""

import itertools
import re

from cachetools import LRUCache

from mitmcodex.conversation.turn import QUOTED_MESSAGE
from mitmcodex.protocol.items import first_unanswered, is_typed, typed_text
from mitmcodex.protocol.request import Request

_GO_BACK = (
    "Codex keeps this in the thread and would send it again. To carry on, go back to before it "
    "(press Esc twice, then Enter), or start a new thread with /new."
)
_GO_FURTHER_BACK = (
    "Codex keeps what was denied in the thread, and sends it again with each new message. To carry on, go back {count} "
    "messages (press Esc twice, Left {presses}, then Enter), or start a new thread with /new."
)
_PLAIN_WORD = re.compile(r"[^\W\d_]{1,14}[,.:;?!]?").fullmatch


def way_back(request: Request, last_passed: LRUCache[str, int]) -> str:
    """Tell the user how many messages to go back to get denied text out of the thread."""
    if not request.route.is_turn:
        return "Nothing was sent."
    items, passed = request.items, last_passed.get(request.thread)
    start = first_unanswered(items)
    start = max([start, *(index + 1 for index in range(start, len(items)) if hash(items[index].raw) == passed)])
    typed = [index for index, item in enumerate(items) if is_typed(item)]
    unanswered = [index for index in typed if index >= start]
    if any(item.is_tool_output for item in items[start:]):  # only leaving the message that led to it takes it out
        unanswered = typed[-len(unanswered) - 1 :]
    if len(unanswered) < 2:
        return _GO_BACK
    # The rest of it may be just what the plugin keeps from being shown.
    words = " ".join(itertools.takewhile(_PLAIN_WORD, typed_text(items[unanswered[0]]).split(maxsplit=5)[:5]))
    presses = {2: "once", 3: "twice"}.get(len(unanswered), f"{len(unanswered) - 1} times")  # a third Esc would cancel
    advice = _GO_FURTHER_BACK.format(count=len(unanswered), presses=presses)
    return f'{advice}{QUOTED_MESSAGE}"{words} ..."' if words else advice
