"""Run mitmproxy's hooks on flows that its proxy core does not drive."""

import inspect
import logging
import time
from collections.abc import Callable, Collection

import attrs
from mitmproxy import addonmanager, ctx, exceptions, hooks, http

logger = logging.getLogger(__name__)

SAVING = frozenset({"save"})
REPORTING = frozenset({"savehar", "dumper", "codex-log"})
"""These addons, by name, write a flow down. They are told of an ending once nobody can change it."""


@attrs.define
class Listeners:
    """Which addons have which hook.

    mitmproxy asks each of its forty addons on every hook, which makes a small turn 30% slower.
    """

    _registered: list[object] = attrs.field(factory=list)
    _by_hook: dict[str, list[list[object]]] = attrs.field(factory=dict)

    def forget(self) -> None:
        self._by_hook = {}

    def of(self, hook: str) -> list[list[object]]:
        manager = ctx.master.addons
        if (registered := list(manager.lookup.values())) != self._registered:
            self._registered, self._by_hook = registered, {}
        if hook not in self._by_hook:
            families = (
                [a for a in addonmanager.traverse([top]) if callable(getattr(a, hook, None))] for top in manager.chain
            )
            self._by_hook[hook] = [family for family in families if family]
        return self._by_hook[hook]

    async def call_only(self, names: Collection[str], hook: str, argument: object) -> None:
        await self._call([[a] for family in self.of(hook) for a in family if _name_of(a) in names], hook, argument)

    async def call(self, hook: str, argument: object, skipping: Collection[str] = ()) -> None:
        families = self.of(hook)
        if skipping:
            families = [[addon for addon in family if _name_of(addon) not in skipping] for family in families]
        await self._call(families, hook, argument)

    async def _call(self, families: list[list[object]], hook: str, argument: object) -> None:
        """Call a hook on each addon. As in mitmproxy, an error skips its family's rest, and `AddonHalt` skips all."""
        for family in families:
            try:
                for addon in family:
                    result = getattr(addon, hook)(argument)
                    if result is not None and inspect.isawaitable(result):
                        await result
            except exceptions.AddonHalt:
                return
            except Exception as error:
                logger.exception(f"Addon error: {error}")


listeners = Listeners()


def _name_of(addon: object) -> str:
    return getattr(addon, "name", None) or type(addon).__name__.lower()


async def run(
    hook: str,
    flow: http.HTTPFlow,
    *,
    may_pause: bool = True,
    skipping: Collection[str] = (),
    before_hold: Callable[[], None] | None = None,
    on_hold: Callable[[float], None] | None = None,
) -> None:
    """Run a flow's hook, then wait while the user holds the flow. Check for a kill afterwards.

    `on_hold` gets the seconds of that wait.
    """
    await listeners.call(hook, flow, skipping)
    if flow.intercepted and may_pause and before_hold:
        before_hold()
    await listeners.call(hooks.UpdateHook.name, [flow])
    if not flow.intercepted:
        return
    since = time.monotonic()
    try:
        if may_pause:
            await flow.wait_for_resume()
            if on_hold:
                on_hold(time.monotonic() - since)
    finally:
        if flow.intercepted:
            flow.resume()
            ctx.master.addons.trigger(hooks.UpdateHook([flow]))


def on_kill(flow: http.HTTPFlow, then: Callable[[], object]) -> None:
    """Call `then` when the flow is killed, which no hook reports. Undo this with `forget_kill`."""

    def kill() -> None:
        flow.resume()  # or whoever waits on an intercepted flow waits for ever
        http.HTTPFlow.kill(flow)
        then()

    vars(flow)["kill"] = kill


def forget_kill(flow: http.HTTPFlow) -> None:
    """Undo `on_kill`, whose reference cycle would keep the flow until the collector runs."""
    vars(flow).pop("kill", None)
