"""The proxy that `mitmcodex run` keeps for as long as its command runs. mitm/tether.py is the other end."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import click

from mitmcodex.accounts import store
from mitmcodex.captures import history
from mitmcodex.launch.tools import FIRST_TURN, PATH, READY, TETHER, Readiness, wait_or_kill
from mitmcodex.protocol.text import printable

HOST = "127.0.0.1"
_MITMDUMP = "mitmcodex.mitm.internals.tethered_dump"
_KEPT_LOGS = 20
_SHOWN_LINES = 25
_PATIENCE = 60
_ROUTINE = (
    rf"^{re.escape(READY)}|^{re.escape(FIRST_TURN)}"
    r"|client (dis)?connect$|Loading script|listening at|config\.toml:$|openai_base_url = "
)


@attrs.define
class RunProxy:
    process: subprocess.Popen[bytes]
    log: Path
    url: str
    side_url: str
    """The same proxy on a second port, which to Codex is another origin."""

    @classmethod
    def start(
        cls, arguments: Sequence[str], capture: str | None, log: Path | None, env: Mapping[str, str]
    ) -> "RunProxy":
        """With None as `capture`, config.yaml's `save_stream_file` is written. With "", nothing is."""
        if log and log.exists() and not log.is_file():
            raise click.ClickException(f"--log needs a plain file, which it reads back. {log} is not one.")
        ports = _two_free_ports()
        command = [sys.executable, "-P", "-m", _MITMDUMP, "-s", str(PATH), *arguments, "-s", str(TETHER)]
        command += [f"--mode=regular@{HOST}:{port}" for port in ports]
        if capture is not None:
            command.append(f"--set=tether_write={capture}")
        try:
            log = log or _new_log()
            with open(log, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
                process = subprocess.Popen(
                    command,
                    env={
                        **os.environ,
                        **env,
                        "PYTHONUNBUFFERED": "1",
                        "PYTHONIOENCODING": "utf-8",
                        history.WANTED: "1",
                    },
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    # Out of the terminal's reach, so that Ctrl-C is the command's alone.
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
        except OSError as error:
            reason = f"Cannot write the proxy's log at {error.filename}: {error.strerror}."
            raise click.ClickException(f"{reason} Name another file with --log.") from None
        return cls(process, log, *(f"http://{HOST}:{port}" for port in ports))

    def wait_until_ready(self) -> Readiness:
        deadline = time.monotonic() + _PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            if ready := re.search(f"{re.escape(READY)}({{.*}})", self._output()):
                readiness: Readiness = json.loads(ready[1])
                return readiness
            time.sleep(0.02)
        raise click.ClickException(f"The proxy did not start. {self.last_words()}")

    def stop(self) -> int:
        """Lets it finish its files, and returns its exit status."""
        assert self.process.stdin
        self.process.stdin.close()
        return wait_or_kill(self.process, _PATIENCE)

    def said(self, start: str) -> list[str]:
        """The lines of its log that start so, after their time."""
        return re.findall(rf"^\[[\d:.]+\] ({re.escape(start)}.*)", self._output(), re.MULTILINE)

    def mentions(self, text: str) -> bool:
        return text in self._output()

    def last_words(self) -> str:
        lines = [line for line in self._output().splitlines() if not re.search(_ROUTINE, line)]
        return "\n  ".join([f"Its log, {self.log}, ends:", *map(printable, lines[-_SHOWN_LINES:])])

    def _output(self) -> str:
        with contextlib.suppress(OSError):
            return self.log.read_text(encoding="utf-8", errors="replace")
        return ""


def _two_free_ports() -> tuple[int, int]:
    """mitmproxy would refuse port 0 twice, as the same address."""
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _new_log() -> Path:
    folder = store.default_path().with_name("logs")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    for old in sorted(folder.glob("run-*.log"))[: 1 - _KEPT_LOGS]:
        with contextlib.suppress(OSError):  # on Windows, another run may have it open
            old.unlink()
    return folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
