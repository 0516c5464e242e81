"""Keep what was said before `--since` off the page. Every request carries it along, as its history."""

import attrs

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.sameness import origin_key
from mitmcodex.protocol.items import Item, Items, first_unanswered, is_typed

LEFT_OUT = "Left out: from before --since"


@attrs.define(repr=False)
class Period:
    """In a thread that began earlier, an item is shown only if a turn of the period brought it.

    The earlier turns need not be in any file that is read, as when a thread was resumed.
    """

    older_threads: set[str] = attrs.field(factory=set)
    """Those with an earlier turn, or with a history from before their first turn that was read."""
    _threads: set[str] = attrs.field(factory=set)
    _earlier: set[int] = attrs.field(factory=set)
    _brought: set[int] = attrs.field(factory=set)

    def take(self, thread: str, turn: CapturedTurn, is_due: bool) -> None:
        """Note which items a turn brought. Every turn must come here in order, also those before the period."""
        items = turn.request.items
        start = first_unanswered(items)
        prompts = [place for place in range(start, len(items)) if is_typed(items[place])]
        if not is_due:
            self.older_threads.add(thread)
            self._earlier.update(map(origin_key, (*items[start:], *turn.reply.items)))
            return
        if not thread or thread not in self._threads:
            self._threads.add(thread)
            if prompts[1:]:  # a compaction keeps the old prompts, and none of their answers
                self._earlier.update(map(origin_key, items[start : prompts[-1]]))
            if not all(origin_key(item) in self._brought for item in items[: prompts[-1] if prompts[1:] else start]):
                self.older_threads.add(thread)
                self._earlier.update(map(origin_key, items[:start]))
        # An output goes with its call, whose key it shares.
        self._brought.update({origin_key(item) for item in items[start:] if not item.is_tool_output} - self._earlier)
        typed_now: Items = items[-1:] if len(items) - 1 in prompts else ()  # though the same words were typed before
        self._brought.update(map(origin_key, (*typed_now, *turn.reply.items)))

    def shows(self, thread: str, item: Item) -> bool:
        return thread not in self.older_threads or origin_key(item) in self._brought
