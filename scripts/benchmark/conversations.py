"""What `usage` and `sessions` cost on a large folder of rollouts, beside ccusage."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import attrs

from benchmark import rollouts
from benchmark.history import MB
from benchmark.setting import Setting, show
from benchmark.targets import ROOT, BenchError, scratch

CCUSAGE = "20.0.24"
_ROUNDS = 3
_BY_DAY = ("usage", "--by", "day")
_BARS = {
    "usage --by day, first run": 5,
    "usage --by day, again": 1,
    "usage --by day, after one more turn": 1,
    "sessions": 1,
    "turns ID": 1,
    "sessions --grep, no match": 2,
}
# A process starts with its parent's peak memory, so each command gets a small parent.
_MEASURE = """
import os, sys
_, status, used = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss / 1e3, file=file)
"""


@attrs.define
class _Runs:
    folder: Path
    seconds: dict[str, list[float]] = attrs.field(factory=lambda: defaultdict(list))
    peaks: dict[str, float] = attrs.field(factory=lambda: defaultdict(float))

    def run(self, name: str, command: Sequence[str], expected: str, status: int = 0) -> str:
        homes = {"CODEX_HOME": str(self.folder / "codex"), "MITMCODEX_HOME": str(self.folder / "state")}
        measured = [sys.executable, "-IS", "-c", _MEASURE, str(figures := self.folder / "figures"), *command]
        done = subprocess.run(measured, env=os.environ | homes, capture_output=True, encoding="utf-8", check=True)
        ended, seconds, peak = map(float, figures.read_text("utf-8").split())
        if ended != status or expected not in done.stdout + done.stderr:
            raise BenchError(f"{name} did not print {expected!r}:\n{(done.stdout + done.stderr)[-2000:]}")
        self.seconds[name].append(seconds)
        self.peaks[name] = max(self.peaks[name], peak)
        return done.stdout

    def mitmcodex(self, name: str, expected: str, *arguments: str, status: int = 0) -> None:
        self.run(name, [sys.executable, "-m", "mitmcodex.cli", *arguments], expected, status)


async def conversations(setting: Setting) -> None:
    """`usage` and `sessions` on 500 MB of rollouts, beside ccusage. --length 10 gives 5 GB, and one round."""
    peer = _install() if "ccusage" in setting.wanted else None
    with scratch() as folder:
        runs = _Runs(folder)
        last, count, output = rollouts.fill(folder / "codex", 500 * MB * setting.length)
        for _ in range(_ROUNDS if setting.length == 1 else 1):
            shutil.rmtree(folder / "state", ignore_errors=True)
            for name in list(_BARS)[:2]:
                if peer:
                    printed = runs.run("ccusage", [peer, "codex", "daily", "--offline", "--json"], "totals")
                    if json.loads(printed)["totals"]["outputTokens"] != output:
                        raise BenchError("ccusage has other totals, so it has not done the same work.")
                runs.mitmcodex(name, f" {output:,} ", *_BY_DAY)
            output -= last.tokens["output_tokens"]
            last.work(1)
            output += last.tokens["output_tokens"]
            runs.mitmcodex("usage --by day, after one more turn", f" {output:,} ", *_BY_DAY)
            runs.mitmcodex("sessions", last.id[-8:], "sessions")
            runs.mitmcodex("turns ID", last.id[-8:], "turns", last.id[-8:])
            runs.mitmcodex("sessions --grep, no match", "no conversation", "sessions", "--grep", "in no text", status=1)
            for name in ("usage with its rankings, first run", "usage with its rankings, again"):
                runs.mitmcodex(name, "Cache misses", "usage")
        print(f"{count:,} files, and a catalog of {(folder / 'state/catalog.db').stat().st_size / MB:.0f} MB")
    medians = {name: statistics.median(seconds) for name, seconds in runs.seconds.items()}
    ratios = {name: seconds / medians["ccusage"] if peer else "-" for name, seconds in medians.items()}
    rows = [(name, medians[name], ratios[name], _BARS.get(name, ""), runs.peaks[name]) for name in medians]
    show(("", "CPU seconds", f"× ccusage {CCUSAGE}", "bar", "peak MB: bar 200"), rows)


def _install() -> str:
    folder = ROOT / ".tools" / f"ccusage-{CCUSAGE}"
    if not (program := folder / "node_modules/.bin/ccusage").exists():
        options = "--silent", "--no-save", "--no-package-lock", f"--prefix={folder}"
        if not shutil.which("npm") or subprocess.call(["npm", "install", *options, f"ccusage@{CCUSAGE}"]):
            raise BenchError("Could not install ccusage with npm. To do without it, give `-t mitmcodex`.")
    return str(program)
