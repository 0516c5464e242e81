"""The workloads on a slow uplink, which lies between each proxy and the backend."""

import contextlib
import itertools
import statistics
from collections.abc import Mapping

from benchmark import codex_lb, targets
from benchmark.client import Conversation, converse
from benchmark.compare import judge, settle
from benchmark.history import MB, source_history
from benchmark.setting import Setting, interleaved, show, spread

_BITS_A_SECOND = 20_000_000
_DIRECT = "direct, zstd level 3 POSTed"


async def uplink_bridge(setting: Setting) -> None:
    """A delta on 1 MB of source text at 20 Mbit/s, bridged: bytes and time."""
    async with contextlib.AsyncExitStack() as stack:
        link = stack.enter_context(targets.throttled(setting.backend, _BITS_A_SECOND))
        proxy = stack.enter_context(targets.mitmcodex(link, *setting.arguments))
        talks = {
            _DIRECT: await stack.enter_async_context(converse(link, post=True, compress=True)),
            "mitmcodex": await stack.enter_async_context(converse(proxy)),
        }
        seconds, sizes = await _measure(setting, talks, turns=10)
    judge(sizes, _DIRECT, bar=1.15, goal=1.0, what="mitmcodex's upload")
    judge(seconds, _DIRECT, bar=1.2, goal=1.0, what="mitmcodex's time")


async def uplink_relay(setting: Setting) -> None:
    """The same delta at 20 Mbit/s, relayed."""
    async with contextlib.AsyncExitStack() as stack:
        link = stack.enter_context(targets.throttled(setting.backend, _BITS_A_SECOND))
        starters = [targets.mitmcodex(link, *setting.arguments, "--set=codex_websockets=relay")]
        starters += [codex_lb.codex_lb(link)] if "codex-lb" in setting.wanted else []
        started = [link, *map(stack.enter_context, starters)]
        talks = {target.name: await stack.enter_async_context(converse(target)) for target in started}
        seconds, _ = await _measure(setting, talks, turns=30)
    judge(seconds, "codex-lb", bar=0.7, goal=0.33)


async def _measure(
    setting: Setting, talks: Mapping[str, Conversation], turns: int
) -> tuple[dict[str, float], dict[str, float]]:
    """The median seconds and uploaded bytes of a turn. The history arrives a question at a time."""
    items = source_history(MB)
    questions = [index for index, item in enumerate(items) if item.get("role") == "user"]
    seconds: dict[str, list[float]] = {name: [] for name in talks}
    sizes: dict[str, list[int]] = {name: [] for name in talks}
    for talk in talks.values():
        for start, end in itertools.pairwise([0, *questions[1:], len(items)]):
            await talk.turn(items[start:end])
    for name in interleaved(list(talks), rounds := setting.count(7)):
        await settle()
        for _ in range(setting.count(turns)):
            seconds[name].append((await talks[name].turn()).seconds)
            sizes[name].append(talks[name].uploaded)
    print(f"{rounds * setting.count(turns)} turns on {len(items)} items, whose outputs are Python's own library")
    size = {name: statistics.median(each) for name, each in sizes.items()}
    show(
        ("target", "median ms", "p99", "uploaded kB", "upstream"),
        [(name, *spread(seconds[name]), size[name] / 1000, talk.transport) for name, talk in talks.items()],
    )
    return {name: statistics.median(each) for name, each in seconds.items()}, size
