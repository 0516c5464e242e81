"""The real mitmdump, running mitmcodex, as a process of its own."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import attrs

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store
from mitmcodex.channel.events import Listening
from mitmcodex.channel.receiver import Receiver
from mitmcodex.launch.tools import PATH, launcher
from mitmcodex.testing.accounts import FakeAccount
from mitmcodex.testing.backend import FakeBackend, upstream_options
from mitmcodex.testing.codex import NOWHERE


class ProxyError(Exception):
    """mitmdump did not start, or did not print what was expected. The message holds its output."""


@attrs.define(eq=False, repr=False)
class Proxy:
    """The real mitmdump, for a `with` block. Without a backend, its upstreams are a closed port on loopback."""

    backend: FakeBackend | None = None
    options: Mapping[str, object] = attrs.field(factory=dict)
    """As for `--set`. A list repeats the option. Unless given, `codex_reconnect` is 1 and `codex_drain` 5."""
    arguments: Sequence[str | Path] = attrs.field(default=(), kw_only=True)
    """More of mitmdump's command line, such as `["-w", path]`."""
    home: Path | None = attrs.field(default=None, kw_only=True)
    """Its MITMCODEX_HOME. A temporary folder by default."""
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    script: Path = attrs.field(default=PATH, kw_only=True)
    port: int = attrs.field(default=0, kw_only=True)
    process: subprocess.Popen[bytes] = attrs.field(init=False)
    _channel: Receiver = attrs.field(init=False)
    _root: Path = attrs.field(init=False)
    _final_output: str | None = attrs.field(default=None, init=False)
    _cleanup: contextlib.ExitStack = attrs.field(factory=contextlib.ExitStack, init=False)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mitmcodex-proxy-")))
            self.home = self.home or self._root / "home"
            self._launch()
            cleanup.callback(self.stop)
            if not (listening := self._channel.wait_for(Listening, self.process, timeout=60)):
                ending = "did not start listening" if self.process.poll() is None else "exited"
                raise ProxyError(f"mitmdump {ending}:\n{self.output}")
            self.port = listening.port
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def url(self) -> str:
        """The proxy's address, for `HTTPS_PROXY`."""
        return f"http://127.0.0.1:{self.port}"

    @property
    def base_url(self) -> str:
        """The value for Codex's `openai_base_url`."""
        return f"{self.url}/backend-api/codex"

    @property
    def ca_file(self) -> Path:
        return self._root / "mitmproxy" / "mitmproxy-ca-cert.pem"

    @property
    def output(self) -> str:
        """What it has printed so far."""
        if self._final_output is not None:
            return self._final_output
        return (self._root / "output").read_text(encoding="utf-8", errors="replace")

    def add_account(
        self, account: FakeAccount, *, priority: int = 0, ceiling: float = 100, allow_paid: bool = False
    ) -> None:
        assert self.home
        with Store(self.home / "accounts.db") as store:
            store.add(Account(account.name, Login(account.auth_json()), True, priority, ceiling, allow_paid))

    def wait_for(self, pattern: str, timeout: float = 20.0) -> re.Match[str]:
        """Wait until its output matches."""
        deadline = time.monotonic() + timeout
        while True:
            exited = self.process.poll() is not None
            if match := re.search(pattern, self.output):
                return match
            if exited or time.monotonic() > deadline:
                raise ProxyError(
                    f"mitmdump {'exited' if exited else 'went on'} without printing {pattern}:\n{self.output}"
                )
            time.sleep(0.02)

    def stop(self) -> int:
        """End it as Ctrl-C would, so that it finishes its files, and return its exit status."""
        self._channel.stop(self.process, 30)
        self._final_output = self.output
        return self.process.returncode

    def _launch(self) -> None:
        options = {
            "confdir": self._root / "mitmproxy",
            "codex_reconnect": 1,
            "codex_drain": 5,
            **(self.backend.options if self.backend else upstream_options(NOWHERE)),
            **self.options,
        }
        command: list[str | Path] = [*launcher("mitmdump"), "-s", self.script]
        command += ["--listen-host", "127.0.0.1", "--listen-port", str(self.port)]
        for name, setting in options.items():
            for value in setting if isinstance(setting, list) else [setting]:
                command += ["--set", f"{name}={str(value).lower() if isinstance(value, bool) else value}"]
        command += self.arguments  # last, since a filter takes all that follows it, loopback upstreams too
        private = {"MITMCODEX_HOME": str(self.home), "CODEX_HOME": str(self._root / "codex")}
        env = {**os.environ, **private, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", **self.env}
        self._final_output, self._channel = None, Receiver()
        env |= self._channel.variables
        with (self._root / "output").open("wb") as output:
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
