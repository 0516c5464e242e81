"""leak-guard: keep keys and tokens out of everything that goes to the model."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import methodcaller
from typing import Literal

import attrs
from cachetools import LRUCache

from mitmcodex.conversation.editing import edit_text, edit_value, texts_in
from mitmcodex.plugins.api import Deny, Plugin, PluginError, Rewrite
from mitmcodex.plugins.memo import Memo
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import counted
from mitmcodex.secrets.finding import GuardScanner
from mitmcodex.secrets.patterns import KNOWN, Scanner

# These route the request, and the model does not read them.
_NOT_TEXT = frozenset({"client_metadata", "prompt_cache_key", "conversation"})
_SHORTEST_POOL_SECRET = 8
_REMEMBERED_POOL_SECRETS = 256
_IS_DISTINCT = re.compile(r"(?![A-Za-z_.]+$)\S{6,}").fullmatch
"""A shorter value, a word or a name from source code would be found in text that has nothing to do with it."""
_REPEATS_BYTES = 2 * MB


@attrs.frozen
class _Found:
    redacted: Item
    kinds: list[str]
    named: dict[str, str]
    """The kind of each value that only the text around it shows to be a secret."""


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
        self._use(GuardScanner({**KNOWN, **own}, frozenset(allow)))

    async def on_request(self, turn: TurnView) -> Deny | Rewrite | None:
        self._follow_pool()
        if turn.upload:
            kinds: list[str] = []
            self._scanner.redact(turn.upload.decode("latin-1"), kinds)
            return _denial(f"the upload holds {_described(kinds)}, and cannot be redacted") if kinds else None
        rewrite, kinds = await self._redaction(turn)
        if rewrite and self._denies:
            return _denial(
                f"{_place(turn.items[min(rewrite.items)]) if rewrite.items else 'it'} holds {_described(kinds)}"
            )
        return rewrite

    async def on_record(self, turn: TurnView) -> Rewrite | None:
        self._follow_pool()
        return (await self._redaction(turn))[0]

    async def _redaction(self, turn: TurnView) -> tuple[Rewrite | None, list[str]]:
        fields = Item(jsontext.join_members({k: value for k, value in turn.fields.items() if k not in _NOT_TEXT}))
        in_fields = await self._memo.map([fields], self._scan_fields)
        in_items = await self._memo.map(turn.items, self._scan_item)
        kinds = [kind for _, found in in_fields + in_items for kind in found.kinds]
        if not kinds:
            return None, kinds
        items = {index: found.redacted for index, found in in_items}
        await self._redact_repeats(turn, [*((0, found) for _, found in in_fields), *in_items], items, kinds)
        changed = jsontext.members(in_fields[0][1].redacted.raw) if in_fields else {}
        reason = f"redacted {_described(kinds)}"
        return Rewrite(reason, items=items, fields=changed, rule=reason), kinds

    async def _redact_repeats(
        self, turn: TurnView, findings: list[tuple[int, _Found]], items: dict[int, Item], kinds: list[str]
    ) -> None:
        """Redact a value that was found by its name where it comes again without it. Earlier items keep their bytes."""
        named: dict[str, tuple[int, str]] = {}
        for index, found in findings:
            named = {value: (index, kind) for value, kind in found.named.items()} | named
        if not named:
            return

        async def repeats_in(item: Item) -> list[str] | None:
            texts = "\n".join(texts_in(item))
            return [value for value in named if value in texts] or None

        memo = self._repeats.setdefault(hash(frozenset(named)), Memo(lambda values: 0, _REPEATS_BYTES))
        for index, values in await memo.map([items.get(at, item) for at, item in enumerate(turn.items)], repeats_in):
            for value in sorted(values, key=len, reverse=True):
                first, kind = named[value]
                if index >= first:
                    replace = methodcaller("replace", value, f"[REDACTED:{kind}]")
                    items[index] = edit_text(items.get(index, turn.items[index]), replace)
                    kinds.append(kind)

    async def _scan_item(self, item: Item) -> _Found | None:
        kinds, named = list[str](), dict[str, str]()
        redacted = edit_text(item, lambda text: self._redact(text, kinds, named))
        return _Found(redacted, kinds, named) if kinds else None

    def _redact(self, text: str, kinds: list[str], named: dict[str, str]) -> str:
        """Redact a text's secrets. Placeholders stay, so that text which was redacted once passes unchanged."""
        pieces, count = self._placeholder.split(text), len(kinds)
        redacted = pieces.copy()
        redacted[::2] = [self._scanner.redact(piece, kinds) for piece in pieces[::2]]
        for piece in pieces[::2] if len(kinds) > count else ():
            for start, end, kind in self._scanner.spans(piece):
                if _IS_DISTINCT(value := piece[start:end]) and self._scanner.redact(value, []) == value:
                    named[value] = kind
        return "".join(redacted)

    async def _scan_fields(self, fields: Item) -> _Found | None:
        """Redact a request's fields, and return only those that changed."""
        kinds, named = list[str](), dict[str, str]()
        before = fields.json()
        after = edit_value(before, lambda text: self._redact(text, kinds, named))
        changed = {name: value for name, value in after.items() if value != before[name]}
        return _Found(Item.of(changed), kinds, named) if kinds else None

    def _follow_pool(self) -> None:
        """Add the pool's new tokens to the scanner. Old ones stay, so that the history keeps its bytes."""
        known = self._scanner.exact
        if fresh := [s for s in self.pool_secrets() if s not in known and len(s) >= _SHORTEST_POOL_SECRET]:
            self._use(attrs.evolve(self._scanner, exact=dict.fromkeys([*known, *fresh][-_REMEMBERED_POOL_SECRETS:])))

    def _use(self, scanner: Scanner) -> None:
        self._scanner = scanner
        kinds = "|".join(map(re.escape, [*scanner.patterns, "pool-token"]))
        self._placeholder = re.compile(rf"(\[REDACTED(?::(?:{kinds}))?\])")
        self._repeats: LRUCache[int, Memo[list[str]]] = LRUCache(16)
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


def _denial(reason: str) -> Deny:
    return Deny(reason, rule=reason)  # it names only kinds of secret, so an audit trail may have all of it


def _described(kinds: list[str]) -> str:
    return f"{counted(len(kinds), 'secret')} ({', '.join(sorted(set(kinds)))})"


def _place(item: Item) -> str:
    if item.is_tool_output:
        return "a tool's output"
    return "a message" if item.type == "message" else "the history"
