"""Run mitmproxy's hooks on flows that its proxy core does not drive."""

import inspect
import logging
import time
from collections.abc import Awaitable, Callable

import attrs
from mitmproxy import addonmanager, ctx, exceptions, hooks, http
from mitmproxy.addons.script import Script

from mitmcodex.mitm.internals import builtin

logger = logging.getLogger(__name__)

SAVING = frozenset({"save"})
REPORTING = frozenset({"savehar", "dumper", "codex-log"})
"""These addons, by name, write a flow down. They are told of an ending once nobody can change it."""
_WAKE_NOBODY = {"confdir", "flow_detail", "listen_host", "listen_port", "mode", "scripts", "termlog_verbosity"}
"""Any other option of mitmproxy's, once it is set, is taken to make one of its addons look at flows."""

type _Families = list[list[object]]


@attrs.define
class Listeners:
    """Which addons have which hook, and whether any but our own would look at a flow.

    mitmproxy asks each of its forty addons on every hook, which makes a small turn 30% slower.
    """

    _registered: list[object] = attrs.field(factory=list)
    _chosen: dict[tuple[str, frozenset[str], bool], _Families] = attrs.field(factory=dict)
    _has_audience: bool | None = None

    def forget(self) -> None:
        self._chosen, self._has_audience = {}, None

    def has_audience(self) -> bool:
        """Whether a UI, another script or an option such as `-w` may look at flows. In plain mitmdump, none does."""
        if (registered := list(ctx.master.addons.lookup.values())) != self._registered:
            self._registered = registered
            self.forget()
        if self._has_audience is None:
            self._has_audience = not builtin.is_mitmdump() or _has_waking_option() or _has_other_addon()
        return self._has_audience

    def call_only(self, names: frozenset[str], hook: str, argument: object) -> Awaitable[None]:
        return self._call(self._of(hook, names, are_wanted=True), hook, argument)

    def call(self, hook: str, argument: object, skipping: frozenset[str] = frozenset()) -> Awaitable[None]:
        return self._call(self._of(hook, skipping, are_wanted=False), hook, argument)

    def _of(self, hook: str, names: frozenset[str], are_wanted: bool) -> _Families:
        """Return the addons with this hook: only those named, or all others. Without an audience, idle ones go."""
        has_audience = self.has_audience()
        if (key := (hook, names, are_wanted)) not in self._chosen:

            def is_chosen(addon: object) -> bool:
                is_awake = has_audience or _is_ours(addon) or _name_of(addon) == "dumper"
                return is_awake and callable(getattr(addon, hook, None)) and (_name_of(addon) in names) == are_wanted

            families = [list(filter(is_chosen, addonmanager.traverse([top]))) for top in ctx.master.addons.chain]
            alone: _Families = [[addon] for family in families for addon in family]
            self._chosen[key] = alone if are_wanted else list(filter(None, families))
        return self._chosen[key]

    async def _call(self, families: _Families, hook: str, argument: object) -> None:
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


def _is_ours(addon: object) -> bool:
    return type(addon).__module__.startswith("mitmcodex.")


def _has_waking_option() -> bool:
    options = ctx.options
    names = (name for name in options.keys() - _WAKE_NOBODY if not name.startswith("codex_"))
    return options.flow_detail > 1 or any(options.has_changed(name) and getattr(options, name) for name in names)


def _has_other_addon() -> bool:
    """Whether there is an addon that neither mitmdump nor we brought. Even one with no hook can wake mitmproxy's."""
    chain = ctx.master.addons.chain
    stock = [top for top in chain if type(top).__module__.startswith("mitmproxy.addons.") and _name_of(top) != "view"]
    others = (addon for addon in addonmanager.traverse(chain) if not (addon in stock or _is_ours(addon)))
    return not all(isinstance(addon, Script) or _only_carries_ours(addon) for addon in others)


def _only_carries_ours(addon: object) -> bool:
    carried = getattr(addon, "addons", ())
    has_hook = any(callable(getattr(addon, hook, None)) for hook in hooks.all_hooks)
    return bool(carried) and all(map(_is_ours, carried)) and not has_hook


async def run(
    hook: str,
    flow: http.HTTPFlow,
    *,
    may_pause: bool = True,
    skipping: frozenset[str] = frozenset(),
    before_hold: Callable[[], None] | None = None,
    on_hold: Callable[[float], None] | None = None,
) -> None:
    """Run a flow's hook, then wait while the user holds the flow. Check for a kill afterwards.

    `on_hold` gets the seconds of that wait.
    """
    await listeners.call(hook, flow, skipping)
    if not (flow.intercepted or listeners.has_audience()):
        return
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
