"""The processes under test, each on a loopback port with its state in a temporary folder."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import attrs

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store
from mitmcodex.launch.tools import PATH, launcher
from mitmcodex.testing import FakeAccount

ROOT = Path(__file__).resolve().parents[2]
_START_SECONDS = 120


class BenchError(Exception):
    """A target failed, so its figures would mean nothing."""


@attrs.define(eq=False)
class Target:
    name: str
    port: int
    pid: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def responses_url(self) -> str:
        return f"{self.url}/backend-api/codex/responses"

    def cpu_seconds(self) -> float:
        """Of all its threads. The number is what clock_getcpuclockid gives, which Python does not wrap."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def megabytes(self, field: Literal["VmRSS", "VmHWM"] = "VmRSS") -> float:
        return megabytes(self.pid, field)

    def failure(self, what: str) -> BenchError:
        tail = self.log.read_text(encoding="utf-8", errors="replace")[-2000:]
        return BenchError(f"{self.name}: {what}. Its output ends:\n{tail}")


def megabytes(pid: int, field: Literal["VmRSS", "VmHWM"]) -> float:
    """Resident now, or at its peak."""
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mitmcodex-bench-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def serving(name: str, command: Sequence[str | Path], port: int, env: Mapping[str, str], cwd: Path) -> Iterator[Target]:
    with scratch() as folder, (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            target = Target(name, port, process.pid, folder / "log")
            deadline = time.monotonic() + _START_SECONDS
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise target.failure("it did not start")
                time.sleep(0.05)
            yield target
        finally:
            process.terminate()
            try:
                process.wait(timeout=30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def direct() -> contextlib.AbstractContextManager[Target]:
    port = free_port()
    return serving("direct", [sys.executable, "-m", "benchmark.backend", str(port)], port, os.environ, ROOT / "scripts")


def throttled(backend: Target, bits_a_second: int) -> contextlib.AbstractContextManager[Target]:
    """The backend, behind a slow uplink."""
    port = free_port()
    command = [sys.executable, "-m", "benchmark.throttle", str(port), str(backend.port), str(bits_a_second)]
    return serving("direct", command, port, os.environ, ROOT / "scripts")


@contextlib.contextmanager
def stock_mitmdump(backend: Target) -> Iterator[Target]:
    """Quiet, or it would print every frame."""
    port = free_port()
    with scratch() as folder:
        mode = f"reverse:{backend.url}@127.0.0.1:{port}"
        command = [*launcher("mitmdump"), "-q", "--mode", mode, "--set", f"confdir={folder}"]
        with serving("mitmdump", command, port, os.environ, ROOT) as target:
            yield target


@contextlib.contextmanager
def mitmcodex(
    backend: Target, *arguments: str | Path, tool: Literal["mitmdump", "mitmweb"] = "mitmdump"
) -> Iterator[Target]:
    """With default options, and one account in its pool."""
    with scratch() as home:
        with Store(home / "accounts.db") as store:
            store.add(Account("bench", Login(FakeAccount("bench").auth_json())))
        with addon("mitmcodex", backend, home, [*launcher(tool), "-s", PATH], arguments) as target:
            yield target


def addon(
    name: str, backend: Target, home: Path, program: Sequence[str | Path], arguments: Sequence[str | Path]
) -> contextlib.AbstractContextManager[Target]:
    """Some version of mitmcodex, with every URL at the backend."""
    port = free_port()
    settings = {
        "confdir": home,
        "listen_host": "127.0.0.1",
        "listen_port": port,
        "codex_upstream": f"{backend.url}/backend-api/codex",
        "codex_api_upstream": f"{backend.url}/v1",
        "codex_token_url": f"{backend.url}/oauth/token",
    }
    command = [*program, *(f"--set={option}={value}" for option, value in settings.items()), *arguments]
    return serving(name, command, port, at_home(home), ROOT)


def at_home(home: Path) -> dict[str, str]:
    return {**os.environ, "MITMCODEX_HOME": str(home), "CODEX_HOME": str(home / "codex")}


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
