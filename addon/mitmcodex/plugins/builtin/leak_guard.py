"""leak-guard: keep keys and tokens out of everything that goes to the model."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

import attrs

from mitmcodex.plugins.api import Deny, Plugin, PluginError, Rewrite
from mitmcodex.plugins.editing import edit_text, edit_value
from mitmcodex.plugins.memo import Memo
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.text import counted
from mitmcodex.secrets.patterns import KNOWN, Scanner

# These route the request, and the model does not read them.
_NOT_TEXT = frozenset({"client_metadata", "prompt_cache_key", "conversation"})
_SHORTEST_POOL_SECRET = 8
_REMEMBERED_POOL_SECRETS = 256


@attrs.frozen
class _Found:
    redacted: Item
    kinds: list[str]


class LeakGuard(Plugin):
    timeout = 30.0
    pool_secrets: Callable[[], Collection[str]] = tuple
    """Set when it is loaded."""

    def __init__(
        self,
        action: Literal["redact", "deny"] = "redact",
        patterns: Mapping[str, str] | None = None,
        allow: Sequence[str] = (),
    ) -> None:
        own = {name: _compile(name, pattern) for name, pattern in (patterns or {}).items()}
        self._denies = action == "deny"
        self._use(Scanner({**KNOWN, **own}, frozenset(allow)))

    async def on_request(self, turn: TurnView) -> Deny | Rewrite | None:
        self._follow_pool()
        if turn.upload:
            kinds: list[str] = []
            self._scanner.redact(turn.upload.decode("latin-1"), kinds)
            return Deny(f"the upload holds {_described(kinds)}, and cannot be redacted") if kinds else None
        fields = Item(jsontext.join_members({k: value for k, value in turn.fields.items() if k not in _NOT_TEXT}))
        in_fields = await self._memo.map([fields], self._scan_fields)
        in_items = await self._memo.map(turn.items, self._scan_item)
        kinds = [kind for _, found in in_fields + in_items for kind in found.kinds]
        if not kinds:
            return None
        if self._denies:
            return Deny(f"{_place(turn.items[in_items[0][0]]) if in_items else 'it'} holds {_described(kinds)}")
        return Rewrite(
            f"redacted {_described(kinds)}",
            items={index: found.redacted for index, found in in_items},
            fields=jsontext.members(in_fields[0][1].redacted.raw) if in_fields else {},
        )

    async def _scan_item(self, item: Item) -> _Found | None:
        kinds: list[str] = []
        redacted = edit_text(item, lambda text: self._scanner.redact(text, kinds))
        return _Found(redacted, kinds) if kinds else None

    async def _scan_fields(self, fields: Item) -> _Found | None:
        """The result holds only the fields that changed."""
        kinds: list[str] = []
        before = fields.json()
        after = edit_value(before, lambda text: self._scanner.redact(text, kinds))
        changed = {name: value for name, value in after.items() if value != before[name]}
        return _Found(Item.of(changed), kinds) if kinds else None

    def _follow_pool(self) -> None:
        """A token that has been refreshed away stays redacted, so the history keeps its bytes."""
        known = self._scanner.exact
        if fresh := [s for s in self.pool_secrets() if s not in known and len(s) >= _SHORTEST_POOL_SECRET]:
            self._use(attrs.evolve(self._scanner, exact=dict.fromkeys([*known, *fresh][-_REMEMBERED_POOL_SECRETS:])))

    def _use(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._memo: Memo[_Found] = Memo(lambda found: len(found.redacted.raw))


def _compile(name: str, pattern: str) -> re.Pattern[str]:
    if not re.fullmatch(r"[\w -]+", name):
        raise PluginError(f"{name!r} cannot name a pattern. Use letters, digits and hyphens.")
    if "\b" in pattern:
        raise PluginError(
            f"the pattern {name} holds a backspace. Write it in 'single quotes', where \\b stays as it is."
        )
    try:
        return re.compile(pattern)
    except re.error as error:
        raise PluginError(f"the pattern {name} is not a regular expression: {error}.") from None


def _described(kinds: list[str]) -> str:
    return f"{counted(len(kinds), 'secret')} ({', '.join(sorted(set(kinds)))})"


def _place(item: Item) -> str:
    if item.is_tool_output:
        return "a tool's output"
    return "a message" if item.type == "message" else "the history"
