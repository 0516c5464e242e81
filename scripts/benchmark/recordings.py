"""What recordings cost: on the disk, in a turn, and to the commands that read them."""

import contextlib
import json
import resource
import statistics
from pathlib import Path

from benchmark.client import Conversation, converse, crowd, small_turns
from benchmark.features import measure
from benchmark.history import MB, history
from benchmark.setting import Setting, interleaved, show, spread
from benchmark.targets import BenchError, scratch

_BYTES_A_TURN = MB / 300
_OWN_ITEMS = 300
"""The bytes that each turn's order and answer add."""


async def recording(setting: Setting) -> None:
    """A recording of 300 turns that reach 1 MB and of 3,000 that reach 10 MB, and the commands on each."""
    sizes, costs = [], dict[str, list[float]]()
    for turns in (setting.count(300), setting.count(3000)):
        with scratch() as folder:
            file = folder / "recording.jsonl"
            final = await grow(setting, turns, f"--set=codex_record={file}")
            sizes.append((turns, final / MB, file.stat().st_size / MB, file.stat().st_size / final))
            commands: dict[str, tuple[list[str | Path], str]] = {
                "turns": ([], f"\n{turns:>4}  "),
                "show": ([str(turns)], " HTTP "),
                "lint": ([], f"Turns checked: {turns}. Findings: none."),
                "scrub": ([folder / "scrubbed.jsonl"], f"Wrote {turns:,} turns"),
            }
            for name, (arguments, expected) in commands.items():
                costs.setdefault(name, []).extend(cost(folder, expected, name, file, *arguments))
    show(("turns", "final history MB", "recording MB", "ratio"), sizes)
    columns = [f"{turns:,} turns, {figure}" for turns, *_ in sizes for figure in ("CPU seconds", "peak MB")]
    show(("command", *columns, "time ratio"), [(name, *each, each[2] / each[0]) for name, each in costs.items()])


async def recorded_turn(setting: Setting) -> None:
    """A small turn, and a delta on 1 MB, with and without a recording."""
    rows = []
    for workload, items in (("small turn", []), ("delta on 1 MB", history(MB))):
        async with contextlib.AsyncExitStack() as stack:
            file = stack.enter_context(scratch()) / "recording.jsonl"
            talks: dict[str, Conversation] = {}
            for name, arguments in {"without": [], "with": [f"--set=codex_record={file}"]}.items():
                target = stack.enter_context(setting.mitmcodex(*arguments))
                (talks[name],) = await stack.enter_async_context(crowd(target, 1))
                await talks[name].turn(items)
            before = {name: talk.target.cpu_seconds() for name, talk in talks.items()}
            seconds: dict[str, list[float]] = {name: [] for name in talks}
            for name in interleaved(list(talks), setting.count(300 if items else 100)):
                talk = talks[name]
                seconds[name] += [(await talk.turn()).seconds] if items else await small_turns(talk, 10)
            count = len(seconds["with"])
            cpu = [(talk.target.cpu_seconds() - before[name]) / count * 1000 for name, talk in talks.items()]
            if file.read_bytes().count(b'\n{"turn":') < count:
                raise BenchError("The recording lacks turns.")
        trips = [spread(each)[0] for each in seconds.values()]
        rows.append((workload, *trips, trips[1] / trips[0], *cpu, cpu[1] / cpu[0]))
    show(("workload", "median ms", "while recording", "ratio", "CPU ms", "while recording", "ratio"), rows)


async def small_recording(setting: Setting) -> None:
    """`mitmcodex turns` as a whole process, on ten turns in a flow file and in a recording."""
    with scratch() as folder:
        files = {"flow file": folder / "small.mitm", "recording": folder / "small.jsonl"}
        await grow(setting, 10, "-w", files["flow file"], f"--set=codex_record={files['recording']}")
        costs: dict[str, list[float]] = {name: [] for name in files}
        for name in interleaved(list(files), setting.count(7)):
            costs[name].append(cost(folder, "\n  10  ", "turns", files[name])[0])
    medians = [statistics.median(each) for each in costs.values()]
    show(("flow file, CPU seconds", "recording", "ratio"), [(*medians, medians[1] / medians[0])])


async def grow(setting: Setting, turns: int, *arguments: str | Path) -> int:
    """One thread whose history grows evenly. Returns its final size."""
    items, taken, size = history(turns * _BYTES_A_TURN), 0, 0
    with setting.mitmcodex(*arguments) as target:
        async with converse(target) as talk:
            for number in range(1, turns + 1):
                start, due = taken, number * (_BYTES_A_TURN - _OWN_ITEMS)
                while taken < len(items) and (size < due or items[taken]["type"] == "function_call_output"):
                    size += len(json.dumps(items[taken], ensure_ascii=False, separators=(",", ":")).encode())
                    taken += 1
                await talk.turn(items[start:taken])
            return talk.size


def cost(folder: Path, expected: str, *arguments: str | Path) -> tuple[float, float]:
    """A command's CPU seconds and peak memory."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    printed, _, peak = measure(folder, *arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if expected not in printed:
        raise BenchError(f"`mitmcodex {arguments[0]}` did not print {expected!r}:\n{printed[-2000:]}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak
