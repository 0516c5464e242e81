"""The benchmark still runs, and still notices a target that fails. No speed is asserted here."""

import re
import subprocess
import sys

import pytest

from benchmark import codex_lb
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

STALL = """
import time
from mitmcodex.plugins import Plugin

class Stall(Plugin):
    async def on_request(self, turn):
        if turn.items[0].text == "sleeps":
            time.sleep(2)
"""


def bench(*arguments):
    command = [sys.executable, "-m", "benchmark", "--length", "0.002", *arguments]
    return subprocess.run(command, cwd=ROOT / "scripts", capture_output=True, encoding="utf-8", timeout=300)


def test_the_compared_workloads_run():
    done = bench("compare", "-t", "direct", "-t", "mitmdump", "-t", "mitmcodex")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\nmitmdump ") == 4
    assert "× direct, whole body POSTed: bar 2" in done.stdout


def test_the_uplink_is_slow_and_the_upload_small():
    """The time has only a lower bound, which load cannot fail."""
    done = bench("uplink", "-t", "mitmcodex")
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith("mitmcodex ")]
    (milliseconds, _, bridged), (_, _, relayed) = ([float(cell.replace(",", "")) for cell in row[1:4]] for row in rows)
    assert milliseconds > bridged * 8 / 20 and relayed < 2 < bridged < 400
    assert re.search(r"upload is .*: bar 1.15 met", done.stdout)


def test_a_scale_workload_can_be_profiled(tmp_path):
    done = bench("slow-reader", "--profile", str(tmp_path / "out.prof"))
    assert done.returncode == 0, done.stderr
    assert "beside the slow reader" in done.stdout
    assert "tottime" in done.stdout


def test_the_workloads_that_lean_on_other_parts_run():
    done = bench("slow-plugin", "plugins", "list-turns", "replay", "recordings")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("─\n") == 8


def test_the_conversations_workload_gets_the_totals_that_it_wrote():
    done = bench("conversations", "-t", "mitmcodex")
    assert (done.returncode, "sessions --grep, no match" in done.stdout) == (0, True), done.stderr


def test_a_target_that_refuses_turns_gets_no_figure():
    done = bench("delta", "-t", "mitmcodex", "--set", "codex_max_body=10k")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: mitmcodex: ")
    assert "median" not in done.stdout


def test_a_stall_before_the_first_event_shows(tmp_path):
    """An async hook that sleeps holds up the whole proxy. Only a lower bound is checked, so load cannot fail it."""
    plugin = tmp_path / "stall.py"
    plugin.write_text(STALL, encoding="utf-8")
    done = bench("slow-plugin", "--set", f"codex_plugins={plugin}")
    (row,) = [line for line in done.stdout.splitlines() if line.startswith("beside a hook that sleeps")]
    assert max(float(cell.replace(",", "")) for cell in row.split()[5:]) > 900


def test_codex_lb_starts_from_a_checkout_that_has_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(codex_lb, "_ENVIRONMENT", tmp_path)
    (tmp_path / "installed").touch()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(sys.executable)
    (tmp_path / "bin" / "codex-lb").write_text(f"#!{tmp_path}/gone/python\nprint('started')", encoding="utf-8")
    assert subprocess.check_output(codex_lb._install()) == b"started\n"
