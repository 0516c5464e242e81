"""mitmcodex alone, at ten times the usual size or under strain, beside the usual figure."""

import asyncio
import multiprocessing
from collections.abc import Awaitable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp

from benchmark.client import Conversation, Result, converse, crowd, small_turns, stream
from benchmark.history import MB, history, message
from benchmark.setting import Setting, show, spread
from benchmark.targets import Target

_DELAY_COLUMNS = ("8 other streams", "delay ms, median", "p99", "worst", "worst wait for a first delta")


async def big_history(setting: Setting) -> None:
    """A small delta on 10 MB of history."""
    rows = []
    for size in (1, 10):
        with setting.mitmcodex() as target:
            async with crowd(target, 1) as (talk,), converse(setting.backend, post=True) as direct:
                idle, items = target.megabytes(), history(size * MB)
                first = (await talk.turn(items)).seconds * 1000
                await direct.turn(items)
                pairs = [(await talk.turn(), await direct.turn()) for _ in range(setting.count(100))]
                through, posted = (spread([result.seconds for result in side]) for side in zip(*pairs, strict=True))
                rows.append((f"{size} MB", first, *through, posted[0], target.megabytes("VmHWM") - idle))
    show(("history", "first turn ms", "delta ms, median", "p99", "POSTed directly", "peak MB over idle"), rows)


async def long_socket(setting: Setting) -> None:
    """5,000 turns on one socket, each adding to the history."""
    rows, seconds = [], list[float]()
    with setting.mitmcodex() as target:
        async with converse(target) as talk:
            for turns in (setting.count(500), setting.count(5000)):
                seconds += [(await talk.turn()).seconds for _ in range(turns - len(seconds))]
                rows.append((turns, talk.size / MB, *spread(seconds[-100:]), target.megabytes()))
    show(("turns", "history MB", "last 100 turns, median ms", "p99", "resident MB"), rows)


async def many_sockets(setting: Setting) -> None:
    """200 sockets at once, each with 100 kB of history and ten turns back to back."""
    rows, items = [], history(MB / 10)
    for count in (setting.count(20), setting.count(200)):
        with setting.mitmcodex() as target:
            async with crowd(target, 1):
                idle = target.megabytes()
            async with crowd(target, count) as talks:
                await asyncio.gather(*(talk.turn(items) for talk in talks))
                before = target.cpu_seconds()
                each = await asyncio.gather(*(_deltas(talk, 10) for talk in talks))
                cpu = (target.cpu_seconds() - before) / (count * 10) * 1000
                rows.append((count, cpu, *spread([s for one in each for s in one]), target.megabytes() - idle))
    show(("sockets", "CPU ms a turn", "round trip ms, median", "p99", "MB over idle"), rows)


async def big_frame(setting: Setting) -> None:
    """The delay that a 32 MB frame causes other streams."""
    loop, rows = asyncio.get_running_loop(), []
    # Another process sends it, so that encoding it does not hold up the streams' reader.
    with setting.mitmcodex() as target, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender:
        await loop.run_in_executor(sender, _send_frame, target, 0)
        async with crowd(target, 8) as talks:
            rows.append(("alone", *await _delays_during(talks, asyncio.sleep(2 * setting.length))))
            for size in (3.2, 32):
                sending = loop.run_in_executor(sender, _send_frame, target, size)
                rows.append((f"beside a {size} MB frame", *await _delays_during(talks, sending)))
    show(_DELAY_COLUMNS, rows)


async def slow_plugin(setting: Setting) -> None:
    """The delay that a plugin causes other streams, when it takes a second over one turn."""
    with setting.mitmcodex(f"--set=codex_plugins={Path(__file__).with_name('slow_plugin.py')}") as target:
        async with crowd(target, 9) as (slow, *talks):
            rows = [("alone", *await _delays_during(talks, asyncio.sleep(2 * setting.length)))]
            for way in ("sleeps", "computes"):
                slow.forget()
                turn = asyncio.ensure_future(slow.turn([message(way)]))
                rows.append((f"beside a hook that {way}", *await _delays_during(talks, turn)))
                if turn.result().seconds < 1:
                    raise target.failure("the slow plugin did not run")
    show(_DELAY_COLUMNS, rows)


async def slow_reader(setting: Setting) -> None:
    """A client that stops reading a 100 MB response for three seconds."""
    events, pause = setting.count(10_000), max(0.5, 3 * setting.length)
    with setting.mitmcodex() as target:
        async with crowd(target, 9) as (slow, *talks):
            alone = await _delays_during(talks, asyncio.sleep(pause / 2))
            idle, before = target.megabytes(), await _padding_sent(setting.backend)
            reading = asyncio.ensure_future(slow.turn(events=events, padding=10_000, pause=pause + 1))
            beside = await _delays_during(talks, asyncio.sleep(pause))
            sent, grown = await _padding_sent(setting.backend) - before, target.megabytes() - idle
            await reading
    show(_DELAY_COLUMNS, [("alone", *alone), ("beside the slow reader", *beside)])
    print(f"Meanwhile the backend could send {sent / MB:.1f} of {events / 100:g} MB; the proxy grew by {grown:.1f} MB")


async def leaks(setting: Setting) -> None:
    """Memory over 10,000 turns, and over 1,000 closed sockets."""
    rows, items = [], history(MB / 10)
    with setting.mitmcodex() as target:
        async with converse(target) as talk:
            for tenth in range(1, 11):
                await small_turns(talk, step := setting.count(1000))
                if tenth in (1, 5, 10):
                    rows.append((f"{tenth * step:,} small turns", target.megabytes()))
    with setting.mitmcodex() as target:
        for tenth in range(1, 11):
            for _ in range(step := setting.count(100)):
                async with converse(target) as talk:
                    await talk.turn(items)
            if tenth in (1, 5, 10):
                rows.append((f"{tenth * step:,} closed sockets of 100 kB", target.megabytes()))
    show(("after", "resident MB"), rows)


async def _deltas(talk: Conversation, count: int) -> list[float]:
    return [(await talk.turn()).seconds for _ in range(count)]


async def _delays_during(talks: Sequence[Conversation], strain: Awaitable[object]) -> tuple[float, ...]:
    """A stall that holds up the requests delays no event, since none has been sent yet. It shows in the wait."""
    task, results = asyncio.ensure_future(strain), list[Result]()
    while not task.done() or not results:
        results += await stream(talks, 100)
    await task
    delays = [delay for result in results for delay in result.delays]
    return *spread(delays), max(delays) * 1000, max(result.wait for result in results) * 1000


def _send_frame(target: Target, megabytes: float) -> None:
    async def send() -> None:
        async with converse(target) as talk:
            await talk.turn([message("x" * int(megabytes * MB))])

    asyncio.run(send())


async def _padding_sent(backend: Target) -> int:
    async with aiohttp.ClientSession() as session, session.get(f"{backend.url}/progress") as response:
        return int((await response.json())["padding"])
