"""Run mitmproxy's hooks on flows that its proxy core does not drive."""

import inspect
import logging
import time
from collections.abc import Callable

import attrs
from mitmproxy import addonmanager, ctx, exceptions, hooks, http

logger = logging.getLogger(__name__)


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

    async def call(self, hook: str, argument: object) -> None:
        """As in mitmproxy, an error skips the rest of its top-level addon, and `AddonHalt` skips everyone."""
        for family in self.of(hook):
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


async def run(
    hook: str,
    flow: http.HTTPFlow,
    *,
    may_pause: bool = True,
    before_hold: Callable[[], None] | None = None,
    on_hold: Callable[[float], None] | None = None,
) -> None:
    """Run a flow's hook, then wait while the user holds the flow. Check for a kill afterwards.

    `on_hold` gets the seconds of that wait.
    """
    await listeners.call(hook, flow)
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
    """mitmproxy's kill only sets `flow.error`, and no hook reports it. Undo this with `forget_kill`."""

    def kill() -> None:
        flow.resume()  # or whoever waits on an intercepted flow waits for ever
        http.HTTPFlow.kill(flow)
        then()

    vars(flow)["kill"] = kill


def forget_kill(flow: http.HTTPFlow) -> None:
    """The callback is a reference cycle, which would keep the flow until the collector runs."""
    vars(flow).pop("kill", None)
