"""The real mitmproxy console in tmux, and the real mitmweb in headless Chromium."""

import contextlib
import io
import os
import re
import select
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from rich.console import Console as RichConsole
from rich.terminal_theme import MONOKAI
from rich.text import Text

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store
from mitmcodex.launch.tools import launcher
from tests.support import SCRIPT, eventually, need, program

PASSWORD = "for-this-test"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Tool:
    """What the two share. All of their state is in `folder`."""

    def __init__(self, backend, folder, *arguments, **options):
        self.folder, self.port = folder, free_port()
        self.base_url = f"http://127.0.0.1:{self.port}/backend-api/codex"
        self.env = {**os.environ, "MITMCODEX_HOME": str(folder / "home"), "LC_ALL": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
        self.arguments = ["-s", SCRIPT, "--listen-host", "127.0.0.1", "--listen-port", str(self.port), *arguments]
        for name, value in {"confdir": folder / "mitmproxy", "codex_drain": 1, **backend.options, **options}.items():
            self.arguments += ["--set", f"{name}={value}"]

    def add_account(self, account, priority=0):
        with Store(self.folder / "home" / "accounts.db") as store:
            store.add(Account(account.name, Login(account.auth_json()), True, priority))


class Terminal:
    """A program in a tmux server of its own. Its screen stays after it exits."""

    columns, lines = 120, 42

    def __init__(self, folder, program_line):
        self.folder, self.program_line, self.env = folder, program_line, {**os.environ, "LC_ALL": "C.UTF-8"}

    def __enter__(self):
        self._sockets = tempfile.TemporaryDirectory()  # a socket's path must be short
        self._tmux = [program("tmux"), "-u", "-f", os.devnull, "-S", Path(self._sockets.name, "tmux")]
        size = ["-x", str(self.columns), "-y", str(self.lines)]
        self.tmux("new-session", "-d", *size, "-c", self.folder, "sh", "-c", '"$@"; read _', "sh", *self.program_line)
        return self

    def __exit__(self, *_):
        subprocess.run([*self._tmux, "kill-server"], capture_output=True)
        self._sockets.cleanup()

    def tmux(self, *arguments):
        done = subprocess.run([*self._tmux, *arguments], env=self.env, capture_output=True, check=True)
        return done.stdout.decode()

    def press(self, *keys):
        """Send each key once the last one is read. Keys that are read together all go to the same window."""
        for key in keys:
            self.tmux("send-keys", key)
            eventually(self._has_read_its_input)

    def _has_read_its_input(self):
        name = self.tmux("display-message", "-p", "#{pane_tty}").strip()  # tmux writes the key before it answers this
        with os.fdopen(os.open(name, os.O_RDONLY | os.O_NOCTTY), "rb", buffering=0) as terminal:
            return not select.select([terminal], [], [], 0)[0]

    def wait_for(self, pattern, timeout=20):
        """The screen, once it matches."""
        deadline = time.monotonic() + timeout
        while not re.search(pattern, screen := self.tmux("capture-pane", "-p")):
            assert time.monotonic() < deadline, f"{pattern} is not on the screen:\n{screen}"
            time.sleep(0.05)
        return screen

    def photograph(self, page):
        drawn = RichConsole(record=True, width=self.columns, file=io.StringIO())
        drawn.print(Text.from_ansi(self.tmux("capture-pane", "-p", "-e", "-N").rstrip("\n")), no_wrap=True)
        style = "display:inline-block;padding:6px;font:13px/16px monospace;color:{foreground};background:{background}"
        page.set_content(
            drawn.export_html(theme=MONOKAI, inline_styles=True, code_format=f'<pre style="{style}">{{code}}</pre>')
        )
        return page.locator("pre").screenshot()


class CodexScreen(Terminal):
    """Codex's terminal UI, in the home and folder of a `Codex`. It prints its exit status when it ends."""

    def __init__(self, codex, *program_line, env=()):
        super().__init__(codex.cwd, ["sh", "-c", '"$@"; echo "status=$?"; sleep 600', "sh", *program_line])
        self.env = {**codex.environment, "LC_ALL": "C.UTF-8", **dict(env)}
        config, trust = codex.home / "config.toml", f'[projects."{codex.cwd}"]\ntrust_level = "trusted"\n'
        if trust not in (settings := config.read_text(encoding="utf-8")):
            config.write_text(settings + trust, encoding="utf-8")

    def wait_for(self, pattern, timeout=30):
        return super().wait_for(pattern, timeout)

    def say(self, text):
        self.tmux("set-buffer", text, ";", "paste-buffer", "-p")
        self.wait_for(f"› {re.escape(text)}")
        self.press("Enter")

    def quit(self):
        eventually(lambda: self.tmux("send-keys", "C-d") or "status=" in self.tmux("capture-pane", "-p"), timeout=60)
        return self.wait_for("status=0")


class Console(Tool, Terminal):
    def __enter__(self):
        self.program_line = [*launcher("mitmproxy"), *self.arguments]
        super().__enter__()
        try:
            self.wait_for(rf"\[127.0.0.1:{self.port}\]", timeout=60)
            eventually(lambda: is_listening(self.port))
        except BaseException:
            self.__exit__()
            raise
        return self

    def command(self, text):
        self.press(":")
        self.tmux("send-keys", "-l", text)
        self.wait_for(re.escape(text[-20:]))
        self.press("Enter")


class Web(Tool):
    def __enter__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        settings = ["--no-web-open-browser", "--web-port", str(port), "--set", f"web_password={PASSWORD}"]
        with (self.folder / "mitmweb.log").open("wb") as log:
            command = [*launcher("mitmweb"), *self.arguments, *settings]
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.api = httpx.Client(
            base_url=self.url, headers={"authorization": f"Bearer {PASSWORD}"}, trust_env=False, timeout=30
        )
        try:
            eventually(lambda: self.process.poll() is not None or is_listening(port), timeout=60)
            assert self.process.poll() is None, self.output
            self.api.headers["x-xsrftoken"] = self.api.get("/updates").cookies["_mitmproxy_xsrf"]  # as its page does
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.api.close()
        self.process.terminate()
        self.process.wait(timeout=30)
        assert "Traceback" not in self.output, self.output

    @property
    def output(self):
        return (self.folder / "mitmweb.log").read_text(encoding="utf-8")

    def open(self, page):
        page.goto(f"{self.url}/?token={PASSWORD}")

    def flows(self):
        return self.api.get("/flows").json()

    def turns(self):
        return [flow for flow in self.flows() if " | turn " in flow["comment"]]

    def view(self, flow, part, name="auto"):
        return self.api.get(f"/flows/{flow['id']}/{part}/content/{name}.json").json()


@contextlib.contextmanager
def browser_page():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need("Chromium", found)
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=_QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 790})
        page.set_default_timeout(20_000)
        yield page
        browser.close()


def keep_screenshot(name, image):
    """`SCREENSHOTS=docs/images pytest tests/mitm/ui/test_real_session.py` remakes the pictures in the docs."""
    assert image.startswith(b"\x89PNG")
    if folder := os.environ.get("SCREENSHOTS"):
        Path(folder, name).write_bytes(image)
