"""What plugins, mitmweb and the capture commands cost at scale."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmark.client import converse, crowd
from benchmark.history import MB, history
from benchmark.setting import Setting, interleaved, show, spread
from benchmark.targets import BenchError, free_port, megabytes, scratch

_PLUGINS = "leak-guard,tool-prune,context-trim"
_COMMAND_SECONDS = 600


async def plugins(setting: Setting) -> None:
    """A small delta on 1 MB, with three built-in plugins and with none."""
    items = history(MB)
    async with contextlib.AsyncExitStack() as stack:
        config = stack.enter_context(scratch()) / "plugins.toml"
        config.write_text('[tool-prune]\nremove = ["tool_0"]\n', encoding="utf-8")
        setups = {"none": [], _PLUGINS: [f"--set=codex_plugins={_PLUGINS}", f"--set=codex_plugin_config={config}"]}
        talks, first = {}, {}
        for name, arguments in setups.items():
            (talks[name],) = await stack.enter_async_context(
                crowd(stack.enter_context(setting.mitmcodex(*arguments)), 1)
            )
            talks[name].forget()
            first[name] = (await talks[name].turn(items)).seconds * 1000
        seconds: dict[str, list[float]] = {name: [] for name in talks}
        for name in interleaved(list(talks), setting.count(200)):
            seconds[name].append((await talks[name].turn()).seconds)
        rows = [(name, first[name], *spread(seconds[name]), talk.sent / MB) for name, talk in talks.items()]
    show(("plugins", "first turn ms", "delta ms, median", "p99", "MB that reached the backend"), rows)


async def mitmweb(setting: Setting) -> None:
    """mitmweb's memory after 500 turns on 1 MB."""
    web = ("--no-web-open-browser", "--web-host=127.0.0.1", f"--web-port={free_port()}")
    with setting.mitmcodex(*web, tool="mitmweb") as target:
        async with crowd(target, 1) as (talk,):
            rows, seconds = [(0, "-", target.megabytes())], list[float]()
            await talk.turn(history(MB))
            for turns in (setting.count(50), setting.count(250), setting.count(500)):
                seconds += [(await talk.turn()).seconds for _ in range(turns - len(seconds))]
                rows.append((turns, f"{spread(seconds[-50:])[0]:.2f}", target.megabytes()))
    show(("turns", "last 50 turns, median ms", "resident MB"), rows)


async def list_turns(setting: Setting) -> None:
    """`mitmcodex turns` on a 1 GB capture."""
    rows = []
    for turns in (setting.count(100), setting.count(1000)):
        with scratch() as folder:
            capture = await _record(setting, folder, turns, MB)
            printed, *cost = measure(folder, "turns", capture, "--json")
            if len(json.loads(printed)) != turns:
                raise BenchError(f"`mitmcodex turns` did not list {turns} turns.")
            rows.append((turns, capture.stat().st_size / MB, *cost))
    show(("turns", "capture MB", "seconds", "peak MB"), rows)


async def replay(setting: Setting) -> None:
    """`mitmcodex replay` on 1,000 turns, each on 100 kB of history."""
    rows = []
    for turns in (setting.count(100), setting.count(1000)):
        with scratch() as folder:
            capture = await _record(setting, folder, turns, MB / 10)
            printed, *cost = measure(folder, "replay", capture)
            if f"{turns:,} turns replayed" not in printed:
                raise BenchError(f"`mitmcodex replay` did not replay {turns} turns: {printed}")
            rows.append((turns, capture.stat().st_size / MB, *cost))
    show(("turns", "capture MB", "seconds", "peak MB"), rows)


async def _record(setting: Setting, folder: Path, turns: int, size: float) -> Path:
    """A real capture, of threads with up to 50 turns each."""
    capture, items = folder / "capture.mitm", history(size)
    with setting.mitmcodex("-w", capture) as target:
        for done in range(0, turns, 50):
            async with converse(target) as talk:
                for number in range(min(50, turns - done)):
                    await talk.turn(() if number else items)
    return capture


def measure(folder: Path, *arguments: str | Path) -> tuple[str, float, float]:
    """What a command printed, its seconds, and its peak memory. The peak from wait4 would include ours."""
    command, printed = [sys.executable, "-m", "mitmcodex.cli", *map(str, arguments)], folder / "printed"
    started, peak = time.perf_counter(), 0.0
    with printed.open("wb") as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            with contextlib.suppress(IndexError):  # it has just ended
                peak = megabytes(process.pid, "VmHWM")
            if time.perf_counter() - started > _COMMAND_SECONDS:
                process.kill()
            time.sleep(0.01)
    text = printed.read_text(encoding="utf-8")
    if process.returncode:
        raise BenchError(f"`mitmcodex {arguments[0]}` ended with status {process.returncode}:\n{text[-2000:]}")
    return text, time.perf_counter() - started, peak
