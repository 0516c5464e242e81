"""One configured plugin, and how its hooks are called: within a time limit, and without stalling anyone."""

import asyncio
import contextlib
import difflib
import inspect
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

import attrs
import msgspec
from cachetools import LRUCache

from mitmcodex.conversation.sameness import canonical
from mitmcodex.plugins.api import HOOKS, Deny, Mode, Plugin, PluginError, Rewrite, Skip
from mitmcodex.plugins.isolation import Threads, failure_of, in_task
from mitmcodex.plugins.memo import Memo, Results
from mitmcodex.plugins.settings import suggestion
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import counted

_RESULTS: dict[str, tuple[type, ...]] = {
    "on_item": (Item, Deny),
    "on_request": (Deny, Rewrite, Skip),
    "on_tool_call": (Deny, Skip),
    "on_response": (),
    "on_audit": (),
    "on_record": (Rewrite,),
}
_REMEMBERED_BYTES = 64 * MB


def _size_of(items: Items) -> int:
    return min(_REMEMBERED_BYTES, 300 + sum(len(item.raw) for item in items))


@attrs.define(repr=False, eq=False)
class Slot:
    plugin: Plugin
    name: str
    mode: Mode
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)]
    needs_history: bool
    hooks: frozenset[str] = attrs.field(init=False)
    _memo: Memo[Item | Deny] = attrs.field(init=False)
    _threads: Threads = attrs.field(factory=Threads, init=False)
    removed: LRUCache[int, Items] = attrs.field(factory=lambda: LRUCache(_REMEMBERED_BYTES, _size_of), init=False)
    """By the hash of an item that `on_request` took text out of, what it put in its place."""

    def __attrs_post_init__(self) -> None:
        _check_hooks(self.plugin)
        self.hooks = frozenset(filter(self.plugin.uses, HOOKS))
        self._memo = Memo(lambda result: len(result.raw if isinstance(result, Item) else result.reason))

    @property
    def enforces(self) -> bool:
        return self.mode == "enforce"

    @property
    def has_record_hook(self) -> bool:
        return type(self.plugin).on_record is not Plugin.on_record

    @property
    def may_rewrite(self) -> bool:
        return self.enforces and bool(self.hooks & {"on_item", "on_request"})

    @property
    def is_guard(self) -> bool:
        """Whether it may take text out of a request that no capture should have either."""
        return (self.may_rewrite or (self.enforces and self.has_record_hook)) and not self.plugin.keeps_originals

    @property
    def is_unpredictable(self) -> bool:
        """Whether only a real request shows what it takes out."""
        return "on_request" in self.hooks and not self.has_record_hook

    @contextlib.asynccontextmanager
    async def guarded(self) -> AsyncIterator[None]:
        """Apply the time limit, and turn whatever goes wrong inside into a `PluginError`."""
        deadline = time.monotonic() + self.timeout
        try:
            async with asyncio.timeout(self.timeout) as limit:
                yield
        except PluginError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            if not limit.expired():
                raise failure_of(error) from error
        if limit.expired() or time.monotonic() > deadline:  # a coroutine that blocks cannot be stopped, only refused
            late = f"no answer within {self.timeout:g} s"
            raise PluginError(late, rule=late)

    async def call(self, hook: str, *arguments: object) -> Any:
        method = getattr(self.plugin, hook)
        result = (
            method(*arguments) if inspect.iscoroutinefunction(method) else await self._threads.run(method, arguments)
        )
        if inspect.isawaitable(result):
            result = await in_task(result)
        if result is None or isinstance(result, _RESULTS[hook]):
            return result
        allowed = " or ".join([*(kind.__name__ for kind in _RESULTS[hook]), "None"])
        raise PluginError(f"{hook} returned {type(result).__name__}, and may return {allowed}")

    async def item_results(self, turn: TurnView) -> Results[Item | Deny]:
        """Return `on_item`'s results for the turn's items, with those from earlier turns."""
        return await self._memo.map(turn.items, self._screen_item)

    async def _screen_item(self, item: Item) -> Item | Deny | None:
        result: Item | Deny | None = await self.call("on_item", item)
        if not isinstance(result, Item):
            return result
        return None if result == item else canonical(checked(result).json())


def combined(results: Results[Item | Deny]) -> Deny | Rewrite | None:
    """Combine the results for single items into one verdict."""
    replaced = {}
    for index, result in results:
        if isinstance(result, Deny):
            return result
        replaced[index] = result
    reason = f"changed {counted(len(replaced), 'item')}"
    return Rewrite(reason, items=replaced, rule=reason) if replaced else None


def _check_hooks(plugin: Plugin) -> None:
    """Raise `PluginError` for a misspelt or malformed hook, which would let everything pass."""
    kind = type(plugin)
    for name in [name for name in dir(kind) if not name.startswith("_") and not hasattr(Plugin, name)]:
        meant = difflib.get_close_matches(
            name.lower(), [*_RESULTS, "needs_history", "runs_in_replay", "keeps_originals"], 1, 0.85
        )
        if meant or (name.startswith("on_") and callable(getattr(kind, name))):
            hint = suggestion(name, meant or HOOKS)
            raise PluginError(f"{name} is not a hook or a setting. {hint} If it is your own, call it _{name}.")
    if all(getattr(kind, hook) is getattr(Plugin, hook) for hook in HOOKS):
        raise PluginError(f"it has no hook. Give it one of: {', '.join(HOOKS)}.")
    for hook in _RESULTS:
        parameters = list(inspect.signature(getattr(Plugin, hook)).parameters)
        try:
            inspect.signature(getattr(plugin, hook)).bind(*parameters[1:])
        except TypeError:
            raise PluginError(f"{hook} has the wrong parameters. Write def {hook}({', '.join(parameters)}).") from None


def replacement_of(replacement: Item | Sequence[Item]) -> Items:
    """Return the items that a `Rewrite` puts in one item's place."""
    return tuple(map(checked, [replacement] if isinstance(replacement, Item) else replacement))


def encoded_fields(rewrite: Rewrite) -> dict[str, bytes | None]:
    return {
        name: value if value is None or isinstance(value, bytes) else jsontext.dumps(value)
        for name, value in rewrite.fields.items()
    }


def checked(item: object) -> Item:
    if not isinstance(item, Item) or not isinstance(item.raw, bytes) or not item.raw.startswith(b"{"):
        raise PluginError("it returned something that is not an Item. Make one with Item.of or Item.message")
    return item
