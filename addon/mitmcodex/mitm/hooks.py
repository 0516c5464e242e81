"""Run mitmproxy's hooks on flows that its proxy core does not drive."""

from collections.abc import Callable

from mitmproxy import ctx, hooks, http


async def run(hook: hooks.Hook, *, may_pause: bool = True) -> None:
    """Run a flow's hook, then wait while the user holds the flow. Check for a kill afterwards."""
    flow: http.HTTPFlow = hook.args()[0]
    await ctx.master.addons.handle_lifecycle(hook)
    if not flow.intercepted:
        return
    try:
        if may_pause:
            await flow.wait_for_resume()
    finally:
        if flow.intercepted:
            flow.resume()
            show_change(flow)


def show_change(flow: http.HTTPFlow) -> None:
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
