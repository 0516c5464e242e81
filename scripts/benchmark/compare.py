"""The four workloads on loopback that have a bar. Targets take turns, so that a noisy machine hits them alike."""

import asyncio
import contextlib
import statistics
from collections.abc import Mapping

from benchmark import earlier
from benchmark.client import DELTAS, Conversation, converse, crowd, small_turns, stream
from benchmark.history import MB, MIX, history
from benchmark.setting import Setting, interleaved, show, spread

_DIRECT_POST = "direct, whole body POSTed"
_DIRECT_ZSTD = "direct, zstd POSTed"


async def small(setting: Setting) -> None:
    """A small turn, round trip."""
    async with contextlib.AsyncExitStack() as stack:
        talks = {target.name: await stack.enter_async_context(converse(target)) for target in setting.targets}
        seconds: dict[str, list[float]] = {name: [] for name in talks}
        for talk in talks.values():
            await small_turns(talk, setting.count(30))
        cpu = dict.fromkeys(talks, 0.0)
        for name in interleaved(list(talks), rounds := setting.count(100)):
            before = talks[name].target.cpu_seconds()
            seconds[name] += await small_turns(talks[name], 10)
            await settle()
            cpu[name] += (talks[name].target.cpu_seconds() - before) / (rounds * 10)
    print(f"{rounds * 10} turns on an open socket, each one message answered by {DELTAS} deltas")
    _show_round_trips(talks, seconds, cpu)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    judge(medians, "codex-lb", bar=0.55, goal=0.33)
    for name in medians:
        if name.startswith(earlier.PREFIX):
            judge(medians, name, bar=1.05, goal=1.0)


async def events(setting: Setting) -> None:
    """CPU for each streamed event, with 8 streams at 200 events a second."""
    by_name = {target.name: target for target in setting.targets}
    costs: dict[str, list[float]] = {name: [] for name in by_name if name != "direct"}
    delays: dict[str, list[float]] = {name: [] for name in by_name}
    count = min(400, setting.count(2000))
    for name in interleaved(list(by_name), rounds := setting.count(7)):
        async with crowd(by_name[name], 8) as talks:
            await settle()
            before = by_name[name].cpu_seconds()
            delays[name] += [delay for result in await stream(talks, count) for delay in result.delays]
            await settle()  # so that what it puts off is charged to it
            if name in costs:
                costs[name].append((by_name[name].cpu_seconds() - before) / (8 * count) * 1e6)
    medians = {name: statistics.median(each) for name, each in costs.items()}
    print(f"{rounds} rounds of {count} events on each stream. CPU is the proxy's; delay is from backend to client")
    show(
        ("target", "CPU µs, median round", "worst round", "delay ms, median", "p99"),
        [(n, medians.get(n, "-"), max(costs[n]) if n in costs else "-", *spread(delays[n])) for n in by_name],
    )
    judge(medians, "codex-lb", bar=0.5, goal=0.25)


async def memory(setting: Setting) -> None:
    """Resident memory, with 8 sockets open."""
    figures = {}
    for target in setting.targets:
        if target is not setting.backend:
            async with crowd(target, 8) as talks:
                await asyncio.gather(*(small_turns(talk, setting.count(20)) for talk in talks))
                figures[target.name] = (target.megabytes(), target.megabytes("VmHWM"))
    print(f"After the workloads above, if any, and {setting.count(20)} small turns on each socket")
    show(("target", "resident MB", "peak"), [(name, *each) for name, each in figures.items()])
    judge({name: each[0] for name, each in figures.items()}, "codex-lb", bar=0.55, goal=0.45)


async def delta(setting: Setting) -> None:
    """A small delta on a 1 MB history, round trip."""
    items = history(MB)
    async with contextlib.AsyncExitStack() as stack:
        talks = {_DIRECT_POST: await stack.enter_async_context(converse(setting.backend, post=True))}
        talks[_DIRECT_ZSTD] = await stack.enter_async_context(converse(setting.backend, post=True, compress=True))
        talks |= {target.name: await stack.enter_async_context(converse(target)) for target in setting.targets}
        seconds: dict[str, list[float]] = {name: [] for name in talks}
        cpu = dict.fromkeys(talks, 0.0)
        for name in interleaved(list(talks), rounds := setting.count(50)):
            talks[name].forget()
            await talks[name].turn(items)
            await settle()
            before = talks[name].target.cpu_seconds()
            seconds[name] += [(await talks[name].turn()).seconds for _ in range(10)]
            await settle()
            cpu[name] += (talks[name].target.cpu_seconds() - before) / (rounds * 10)
    print(f"{rounds * 10} turns on {len(items)} items: {MIX}")
    print("Where the upstream is a WebSocket, only the delta travels")
    _show_round_trips(talks, seconds, cpu)
    judge({name: statistics.median(each) for name, each in seconds.items()}, _DIRECT_POST, bar=2, goal=1.2)


async def settle() -> None:
    """Work that a target puts off until after a turn must not land on the next target's clock."""
    await asyncio.sleep(0.03)


def _show_round_trips(
    talks: Mapping[str, Conversation], seconds: Mapping[str, list[float]], cpu: Mapping[str, float]
) -> None:
    """`cpu` is each target's own, for one turn. For a direct one, that is the backend's."""
    rows = [(name, *spread(seconds[name]), cpu[name] * 1000, talk.transport) for name, talk in talks.items()]
    show(("target", "median ms", "p99", "CPU ms", "upstream"), rows)


def judge(figures: Mapping[str, float], yardstick: str, *, bar: float, goal: float, what: str = "mitmcodex") -> None:
    if "mitmcodex" in figures and yardstick in figures:
        ratio = figures["mitmcodex"] / figures[yardstick]
        verdicts = (f"{name} {at} {'met' if ratio <= at else 'MISSED'}" for name, at in (("bar", bar), ("goal", goal)))
        print(f"{what} is {ratio:.2f} × {yardstick}: {', '.join(verdicts)}")
