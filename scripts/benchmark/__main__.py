"""The benchmark's command line."""

import asyncio
import contextlib
import os
import platform
import pstats
import re
import sys
from importlib.metadata import version
from pathlib import Path

import click

from benchmark import codex_lb, compare, conversations, earlier, features, recordings, scale, targets, uplink, usage
from benchmark.setting import Setting

_COMPARED = (compare.small, compare.events, compare.memory, compare.delta)
_UPLINK = (uplink.uplink_bridge, uplink.uplink_relay)
_SCALE = (
    scale.big_history,
    scale.long_socket,
    scale.many_sockets,
    scale.big_frame,
    scale.slow_plugin,
    scale.slow_reader,
    scale.leaks,
)
_FEATURES = (features.plugins, features.mitmweb, features.list_turns, features.replay)
_RECORDINGS = (recordings.recording, recordings.recorded_turn, recordings.small_recording)
_GROUPS = {
    "compare": _COMPARED,
    "uplink": _UPLINK,
    "scale": _SCALE,
    "features": _FEATURES,
    "recordings": _RECORDINGS,
    "reports": (conversations.conversations, usage.usage, usage.report),
}
_WORKLOADS = {workload.__name__.replace("_", "-"): workload for group in _GROUPS.values() for workload in group}
_TARGETS = ("direct", "mitmdump", "mitmcodex", "codex-lb", "ccusage")
_LISTING = "\b\n" + "\n".join(f"{name:17}{workload.__doc__}" for name, workload in _WORKLOADS.items())


@click.command(epilog=_LISTING, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1, type=click.Choice([*_GROUPS, *_WORKLOADS]), metavar="[WORKLOAD]...")
@click.option("-t", "--target", "chosen", multiple=True, type=click.Choice(_TARGETS), help="Repeatable. Default: all.")
@click.option(
    "--commit", "commits", multiple=True, metavar="REVISION", help="Compare with this commit too. Repeatable."
)
@click.option("--length", default=1.0, type=click.FloatRange(0, 10, min_open=True), help="Multiplies every count.")
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="An option for mitmcodex.")
@click.option("--profile", type=click.Path(dir_okay=False, path_type=Path), help="Profile mitmcodex into this file.")
def main(
    names: tuple[str, ...],
    chosen: tuple[str, ...],
    commits: tuple[str, ...],
    length: float,
    options: tuple[str, ...],
    profile: Path | None,
) -> None:
    """Run workloads on loopback, by name or by group.

    The groups are `compare` and `uplink`, which are the default, and `scale`, `features`, `recordings` and `reports`.
    A profile covers the last mitmcodex to end, so give it one workload.
    """
    if sys.platform != "linux":
        raise click.ClickException("The benchmark needs Linux, to read other processes' CPU time and memory.")
    workloads = [each for name in names or ["compare", "uplink"] for each in _GROUPS.get(name) or [_WORKLOADS[name]]]
    settings = [f"--set={option}" for option in options]
    arguments = list(settings)
    if profile:
        arguments += ["-s", str(Path(__file__).with_name("profiler.py")), f"--set=bench_profile={profile.resolve()}"]
    wanted = chosen or (("mitmcodex",) if profile else _TARGETS)
    chosen, commits = (wanted, commits) if set(workloads) & set(_COMPARED) else ((), ())
    print(_machine())
    try:
        with contextlib.ExitStack() as stack:
            backend = stack.enter_context(targets.direct())
            starters: dict[str, contextlib.AbstractContextManager[targets.Target]] = {
                "direct": contextlib.nullcontext(backend),
                "mitmdump": targets.stock_mitmdump(backend),
                "mitmcodex": targets.mitmcodex(backend, *arguments),
                "codex-lb": codex_lb.codex_lb(backend),
            }
            started = [stack.enter_context(starters[name]) for name in _TARGETS if name in chosen and name in starters]
            started += [stack.enter_context(earlier.commit(backend, revision, *settings)) for revision in commits]
            for workload in workloads:
                click.secho(f"\n{workload.__doc__}", bold=True)
                asyncio.run(workload(Setting(backend, started, length, arguments, wanted)))
    except targets.BenchError as error:
        raise click.ClickException(str(error)) from None
    if profile:
        pstats.Stats(str(profile)).strip_dirs().sort_stats("tottime").print_stats(40)


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB, "
        f"load {os.getloadavg()[0]:.1f} at the start\n"
        f"Python {platform.python_version()}, mitmproxy {version('mitmproxy')}, codex-lb {codex_lb.VERSION}"
    )


if __name__ == "__main__":
    main()
