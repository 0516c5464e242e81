"""What `usage` and the report cost."""

import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from benchmark.history import MB
from benchmark.recordings import cost, grow
from benchmark.setting import Setting, show
from benchmark.targets import BenchError, scratch

_ROUNDS = 3


async def usage(setting: Setting) -> None:
    """`mitmcodex usage` over 100 sessions of 100 turns, beside `json.loads` of their lines."""
    sessions, turns = setting.count(100), setting.count(100)
    with scratch() as folder:
        first, least = folder / "first.jsonl", folder / "least.jsonl"
        await grow(setting, turns, f"--set=codex_record={first}")
        await grow(setting, 2, f"--set=codex_record={least}")
        data = first.read_bytes()
        thread = json.loads(data.splitlines()[-1])["thread"].encode()
        files = [folder / f"{number}.jsonl" for number in range(sessions)]
        for number, file in enumerate(files):
            file.write_bytes(data.replace(thread, b"thread-%d" % number))
        lines = [line for file in files for line in file.read_bytes().splitlines()]
        rounds = []
        for _ in range(_ROUNDS):
            started = time.process_time()
            for line in lines:
                json.loads(line)
            loading = time.process_time() - started
            seconds, peak = cost(folder, f" {sessions * turns:,} ", "usage", *files)
            rounds.append((loading, cost(folder, "total", "usage", least)[0], seconds, peak))
    loading, start_up, seconds, peak = map(statistics.median, zip(*rounds, strict=True))
    figures = len(data) * sessions / MB, loading, start_up, seconds, (seconds - start_up) / loading, peak
    show(("MB", "json.loads, CPU seconds", "start-up", "usage", "ratio: bar 10", "peak MB: bar 200"), [figures])


async def report(setting: Setting) -> None:
    """The page for 300 turns and for 3,000: its size, and the time to open it and to search it in Chromium."""
    rows = []
    for turns in (setting.count(300), setting.count(3000)):
        with scratch() as folder:
            file, page = folder / "recording.jsonl", folder / "report.html"
            await grow(setting, turns, f"--set=codex_record={file}")
            seconds, peak = cost(folder, f"Wrote {turns:,} turns", "report", file, "-o", page)
            sizes = file.stat().st_size / MB, page.stat().st_size / MB
            rows.append((turns, *sizes, seconds, peak, *await _in_browser(page)))
    show(("turns", "recording MB", "page MB", "CPU seconds", "peak MB", "opening, CPU ms", "search, CPU ms"), rows)
    show(("opening, ratio: bar 10", "search, ratio: bar 10"), [[rows[1][n] / rows[0][n] for n in (-2, -1)]])


async def _in_browser(file: Path) -> tuple[float, float]:
    from playwright.async_api import async_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        raise BenchError("The report's workload needs Chromium on PATH.")
    rounds = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        for _ in range(_ROUNDS):
            page = await browser.new_page()
            tools = await page.context.new_cdp_session(page)
            await tools.send("Performance.enable", {"timeDomain": "threadTicks"})
            await page.goto(file.as_uri())
            await page.wait_for_selector(".plot")
            opened = _busy_ms(await tools.send("Performance.getMetrics"))
            await page.fill("#search", "socket_stream")
            await page.wait_for_selector("#results [role=status]")
            rounds.append((opened, _busy_ms(await tools.send("Performance.getMetrics")) - opened))
            await page.close()
        await browser.close()
    opening, searching = map(statistics.median, zip(*rounds, strict=True))
    return opening, searching


def _busy_ms(answer: dict[str, Any]) -> float:
    return next(1000 * float(each["value"]) for each in answer["metrics"] if each["name"] == "TaskDuration")
