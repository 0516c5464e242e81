"""The benchmark still runs, and still notices a target that fails. Nothing here is timed."""

import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def bench(*arguments):
    command = [sys.executable, "-m", "bench", "--length", "0.002", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=300)


def test_the_compared_workloads_run():
    done = bench("compare", "-t", "direct", "-t", "mitmdump", "-t", "mitmcodex")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\nmitmdump ") == 4
    assert "× direct, whole body POSTed: bar 2" in done.stdout


def test_a_scale_workload_can_be_profiled(tmp_path):
    done = bench("slow-reader", "--profile", str(tmp_path / "out.prof"))
    assert done.returncode == 0, done.stderr
    assert "beside the slow reader" in done.stdout
    assert "tottime" in done.stdout


def test_the_workloads_that_lean_on_other_parts_run():
    done = bench("slow-plugin", "plugins", "list-turns", "replay")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("─\n") == 4


def test_a_target_that_refuses_turns_gets_no_figure():
    done = bench("delta", "-t", "mitmcodex", "--set", "codex_max_body=10k")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: mitmcodex: ")
    assert "median" not in done.stdout
