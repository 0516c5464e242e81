"""The proxy that `mitmcodex run` keeps for as long as its command runs. mitm/tether.py is the other end."""

import os
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click

from mitmcodex.captures import history
from mitmcodex.channel import HOST
from mitmcodex.channel.events import Event, Notice, Ready
from mitmcodex.channel.receiver import Receiver
from mitmcodex.launch.run_log import RunLog
from mitmcodex.launch.tools import TETHER, with_addon

_PATIENCE = 60


class RunProxy:
    def __init__(
        self,
        arguments: Sequence[str],
        capture: str | None,
        log_path: Path | None,
        env: Mapping[str, str],
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        """Start mitmdump. `capture` is its flow file: None for the one in config.yaml, and "" for none."""
        self.log, self.channel = RunLog(log_path), Receiver(on_event)
        self.ports = _two_free_ports()
        """One for turns, and one for side requests, which Codex needs on another origin."""
        command = [*with_addon("mitmdump"), *arguments, "-s", str(TETHER)]
        command.append("--set=rfile")  # with one from config.yaml, mitmdump would exit once it had read the file
        command += [f"--mode=regular@{HOST}:{port}" for port in self.ports]
        if capture is not None:
            command.append(f"--save-stream-file={capture}")
        self.process = subprocess.Popen(
            command,
            env={**os.environ, **env, **self.channel.variables, history.WANTED: "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Out of the terminal's reach, so that Ctrl-C is the command's alone.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self.process.stdout
        self.log.follow(self.process.stdout)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.ports[0]}"

    def wait_until_ready(self) -> Ready:
        if not (ready := self.channel.wait_for(Ready, self.process, _PATIENCE)):
            self.stop()
            raise click.ClickException(f"The proxy did not start. {self.last_words()}")
        return ready

    def stop(self) -> int:
        """Stop the proxy once it has finished its files, and return its exit status."""
        status = self.channel.stop(self.process, _PATIENCE)
        self.log.close()
        return status

    def last_words(self) -> str:
        """Return the end of the proxy's output, less the notices, which are shown by themselves."""
        return self.log.last_words([event.text for event in self.channel.events if isinstance(event, Notice)])


def _two_free_ports() -> tuple[int, int]:
    """mitmproxy would refuse port 0 twice, as the same address."""
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]
