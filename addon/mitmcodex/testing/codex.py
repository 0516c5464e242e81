"""Drive the real Codex binary through its app server, with a home of its own and every URL on loopback."""

import contextlib
import itertools
import json
import math
import os
import queue
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from mitmcodex.channel.receiver import wait_or_kill
from mitmcodex.launch import daemon
from mitmcodex.launch.batch_files import without_shell
from mitmcodex.launch.codex import find_codex
from mitmcodex.protocol.jsontext import peek
from mitmcodex.testing.accounts import FakeAccount
from mitmcodex.testing.backend import FakeBackend
from mitmcodex.testing.replies import Json

# Nothing listens on the discard port, so a request that has no business being made fails on this machine.
NOWHERE = "http://127.0.0.1:9"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_INHERITED = ("PATH", "SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "TMPDIR", "LANG")
_LOG_FILTER = (
    "error,codex_core::responses_retry=warn,codex_core::client=warn,codex_api::endpoint::responses_websocket=info"
)


@attrs.frozen
class CodexTurn:
    """Everything from one user message to Codex's being idle again."""

    status: str
    """`completed`, `failed` or `interrupted`."""
    error: str | None
    items: list[Json]
    """As Codex's app server reports them."""

    @property
    def answer(self) -> str:
        return "\n".join(item["text"] for item in self.items if item["type"] == "agentMessage")


@attrs.define(eq=False, repr=False)
class Codex:
    """Real Codex, for a `with` block. Commands that the model asks for really run, with no sandbox, in `cwd`."""

    base_url: str
    backend: FakeBackend | None = None
    """Where Codex's own side requests go. A ChatGPT login needs it."""
    account: FakeAccount | None = None
    model: str | None = attrs.field(default=None, kw_only=True)
    cwd: Path | None = attrs.field(default=None, kw_only=True)
    config: Mapping[str, object] = attrs.field(factory=dict, kw_only=True)
    """More keys for config.toml, dotted."""
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    timeout: float = attrs.field(default=60.0, kw_only=True)
    deadline: float = attrs.field(default=math.inf, kw_only=True)
    """When to stop waiting for the app server, by `time.monotonic`, even if it keeps talking."""
    home: Path = attrs.field(init=False)
    thread: str | None = attrs.field(default=None, init=False)
    notifications: list[Json] = attrs.field(factory=list, init=False)
    _root: Path = attrs.field(init=False)
    _process: subprocess.Popen[bytes] | None = attrs.field(default=None, init=False)
    _inbox: queue.Queue[Json | None] = attrs.field(factory=queue.Queue, init=False)
    _ids: "itertools.count[int]" = attrs.field(factory=itertools.count, init=False)
    _turn: str = attrs.field(default="", init=False)
    _unread: int = attrs.field(default=0, init=False)
    _folder: tempfile.TemporaryDirectory[str] = attrs.field(init=False)

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="mitmcodex-codex-", ignore_cleanup_errors=True)
        self._root = Path(self._folder.name).resolve()
        self.home, self.cwd = self._root / "home", self.cwd or self._root / "project"
        for path in (self.home, self.cwd):
            path.mkdir(parents=True, exist_ok=True)
        (self._root / "log").touch()
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in self._settings().items() if value is not None]
        (self.home / "config.toml").write_text("".join(lines), encoding="utf-8")
        if self.account:
            self.account.write_auth(self.home / "auth.json")
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        daemon.kill(self.home)
        self._folder.cleanup()

    @property
    def environment(self) -> dict[str, str]:
        """The variables to run the binary with."""
        side = self.backend.url if self.backend else NOWHERE
        return {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            **dict.fromkeys(("HOME", "USERPROFILE", "CODEX_HOME"), str(self.home)),
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), NOWHERE),
            "NO_PROXY": "127.0.0.1",
            "CODEX_REFRESH_TOKEN_URL_OVERRIDE": f"{side}/oauth/token",
            "RUST_LOG": _LOG_FILTER,
            **self.env,
        }

    @property
    def log(self) -> str:
        return _COLOUR.sub("", (self._root / "log").read_text(encoding="utf-8", errors="replace"))

    @property
    def sockets(self) -> int:
        """How many WebSockets it has opened. Each thread needs one; any more are reconnects."""
        return self.log.lower().count("successfully connected to")

    @property
    def retries(self) -> int:
        """How many requests Codex sent again, the hidden first retry included."""
        return sum("codex_core::responses_retry" in line for line in self.log.splitlines())

    def ask(self, text: str, **params: Any) -> CodexTurn:
        self.start(text, **params)
        return self.finish()

    def start(self, text: str, **params: Any) -> None:
        if self.thread is None:
            self.new_thread()
        result = self.call("turn/start", threadId=self.thread, input=[{"type": "text", "text": text}], **params)
        self._turn = result["turn"]["id"]

    def finish(self) -> CodexTurn:
        start = self._unread
        turn = self.wait_for("turn/completed")["turn"]
        done = [n["params"] for n in self.notifications[start : self._unread] if n["method"] == "item/completed"]
        items = [params["item"] for params in done if params["threadId"] == self.thread]
        return CodexTurn(turn["status"], (turn.get("error") or {}).get("message"), items)

    def new_thread(self) -> str:
        self.thread = str(self.call("thread/start", cwd=str(self.cwd))["thread"]["id"])
        return self.thread

    def steer(self, text: str) -> None:
        """Type while the answer streams."""
        self.call("turn/steer", threadId=self.thread, expectedTurnId=self._turn, input=[{"type": "text", "text": text}])

    def interrupt(self) -> None:
        """Press Esc."""
        self.call("turn/interrupt", threadId=self.thread, turnId=self._turn)

    def compact(self) -> CodexTurn:
        self.call("thread/compact/start", threadId=self.thread)
        return self.finish()

    def call(self, method: str, **params: Any) -> Json:
        """Send the app server any request, and return its result."""
        if self._process is None:
            self._launch()
        number = next(self._ids)
        self._write({"id": number, "method": method, "params": params})
        reply = self._read(lambda message: message.get("id") == number and "method" not in message)
        if "error" in reply:
            raise RuntimeError(f"Codex refused {method}: {reply['error']}")
        return dict(reply["result"])

    def wait_for(self, method: str) -> Json:
        """Wait for this thread's next such notification, and return its parameters."""
        while True:
            if self._unread == len(self.notifications):
                self._read(lambda message: "method" in message)
            notification = self.notifications[self._unread]
            self._unread += 1
            params = dict(notification.get("params") or {})
            if notification["method"] == method and params.get("threadId", self.thread) == self.thread:
                return params

    def exec(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run `codex exec` to its end, in place of the app server."""
        command = without_shell([self._binary(), "exec", "--skip-git-repo-check", *arguments])
        done = subprocess.run(
            command,
            cwd=self.cwd,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=self.timeout,
        )
        with (self._root / "log").open("a", encoding="utf-8") as log:
            log.write(done.stderr)
        return done

    def stop(self) -> None:
        """End the app server. The home stays until the `with` block ends."""
        process, self._process = self._process, None
        if process and process.stdin:
            with contextlib.suppress(OSError):
                process.stdin.close()
            wait_or_kill(process, 5)

    def _settings(self) -> dict[str, object]:
        return {
            "model": self.model,
            "openai_base_url": self.base_url,
            "chatgpt_base_url": f"{self.backend.url if self.backend else NOWHERE}/backend-api/",
            "check_for_update_on_startup": False,
            "cli_auth_credentials_store": "file",
            "approval_policy": "never",
            "sandbox_mode": "danger-full-access",
            "allow_login_shell": False,
            "analytics.enabled": False,
            "features.plugins": False,
            "features.apps": False,
            "features.daemon_updates": False,
            "features.shell_snapshot": False,
            **self.config,
        }

    def _binary(self) -> str:
        if binary := find_codex():
            return str(binary)
        raise FileNotFoundError("Codex is not installed. Put it on PATH, or install openai-codex-cli-bin.")

    def _launch(self) -> None:
        with (self._root / "log").open("ab") as log:
            command = without_shell([self._binary(), "app-server"])
            process = self._process = subprocess.Popen(
                command, cwd=self.cwd, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self._inbox = queue.Queue()
        threading.Thread(target=_pump, args=(process, self._inbox), daemon=True).start()
        client = {"name": "mitmcodex", "version": "0"}
        self.call("initialize", clientInfo=client, capabilities={"experimentalApi": True})
        self._write({"method": "initialized"})

    def _write(self, message: Json) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        self._process.stdin.flush()

    def _read(self, wanted: Callable[[Json], bool]) -> Json:
        while True:
            try:
                message = self._inbox.get(timeout=max(0, min(self.timeout, self.deadline - time.monotonic())))
            except queue.Empty:
                raise TimeoutError(f"Codex said nothing for {self.timeout:g} s. Its log:\n{self.log}") from None
            if message is None:
                raise RuntimeError(f"Codex exited. Its log:\n{self.log}")
            if "method" in message:
                self.notifications.append(message)
            if wanted(message):
                return message


def _pump(process: subprocess.Popen[bytes], inbox: queue.Queue[Json | None]) -> None:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            inbox.put(peek(line))
    inbox.put(None)
