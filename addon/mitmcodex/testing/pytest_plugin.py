"""The `codex_replay` fixture, its marker and `--codex-record`. pytest finds them wherever mitmcodex is installed."""

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import pytest

from mitmcodex.accounts.refresh import TOKEN_URL
from mitmcodex.accounts.store import default_path
from mitmcodex.captures import history
from mitmcodex.captures.recording import lines, reader
from mitmcodex.channel.events import Drift
from mitmcodex.display.diff import text_diff
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.routes import Backends
from mitmcodex.protocol.text import counted, printable
from mitmcodex.testing.backend import Received
from mitmcodex.testing.proxy import Proxy, ProxyError

_MARKER = "codex_cassette"
_SEE, _SIDES = " To see them, add -v.", ("recorded", "live")
_DRIFT = pytest.StashKey[dict[str, list[Drift]]]()
_LIVE = {"codex_upstream": Backends().chatgpt, "codex_api_upstream": Backends().api, "codex_token_url": TOKEN_URL}


@attrs.define(eq=False, repr=False)
class ReplayProxy(Proxy):
    @property
    def drift(self) -> list[Drift]:
        """Each output so far that reads differently from the recorded one, though its action ended as recorded."""
        if self.process.poll() is None:
            self._channel.ask(timeout=30)  # the answer comes after every event that is under way
        return [event for event in self._channel.events if isinstance(event, Drift)]

    @property
    def requests(self) -> list[Received]:
        """The turns that have ended, each with its whole history, as the backend got it or would have."""
        with Path(str(self.options["codex_record"]).removeprefix("+")).open("rb") as file:
            return [
                Received(
                    method=turn.method,
                    path=turn.meta.target,
                    headers=dict(turn.headers),
                    raw=turn.body,
                    body=jsontext.peek(turn.body) | {"input": [item.json() for item in turn.request.items]},
                    account=turn.meta.account,
                    status=turn.status or 0,
                    output=[item.json() for item in turn.reply.items],
                )
                for turn in reader.read(file, lambda done, size: None)
                if turn.meta.kind == "turn" and not turn.meta.prewarm
            ]


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "What Codex's cassettes record: nothing (the default), a missing file once, what is new, or all afresh."
    parser.getgroup("mitmcodex").addoption("--codex-record", choices=("none", "once", "new", "all"), help=text)


def pytest_configure(config: pytest.Config) -> None:
    text = "codex_replay() takes cassettes/MODULE/TEST.jsonl beside the test, with these options for the proxy"
    config.addinivalue_line("markers", f"{_MARKER}(name=None, **options): {text}.")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    by_test, write = config.stash.get(_DRIFT, {}), terminalreporter.write_line
    if total := sum(map(len, by_test.values())):
        is_verbose = config.get_verbosity() > 0
        write(f"mitmcodex replay: {counted(total, 'output')} differed from the recording." + _SEE * (not is_verbose))
        for test, drift in by_test.items() if is_verbose else ():
            for each in drift:
                write(printable(f"{test}: `{each.action}`\n{text_diff(each.recorded, each.live, _SIDES)}"))


@pytest.fixture
def codex_replay(request: pytest.FixtureRequest) -> Iterator[Callable[..., ReplayProxy]]:
    """`codex_replay(capture, **options)` starts the proxy on a capture. Point Codex at its `base_url`.

    With the marker `codex_cassette`, `capture` may be left out. A request that the capture does not hold fails the
    test, even if the code under test hides the error.
    """
    started: list[ReplayProxy] = []
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="mitmcodex-requests-")))

        def start(capture: str | os.PathLike[str] | None = None, **options: object) -> ReplayProxy:
            seen = folder / f"{len(started)}{lines.SUFFIX}"
            seen.touch()
            try:
                started.append(running.enter_context(_proxy(request, capture, {"codex_record": seen, **options})))
            except ProxyError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            return started[-1]

        yield start
    if drift := [each for proxy in started for each in proxy.drift]:
        request.config.stash.setdefault(_DRIFT, {})[request.node.nodeid] = drift
    # The proxy exits with 1 after a miss, or if it could not save its cassette.
    if failed := [proxy.output for proxy in started if proxy.process.returncode == 1]:
        pytest.fail("\n".join(failed), pytrace=False)


def _proxy(
    request: pytest.FixtureRequest, capture: str | os.PathLike[str] | None, overrides: dict[str, Any]
) -> ReplayProxy:
    """Make the proxy for a test. Only a mode that records gets the real backend and the user's pool."""
    marker = request.node.get_closest_marker(_MARKER)
    options = {**(marker.kwargs if marker else {}), **overrides}
    name = options.pop("name", marker.args[0] if marker and marker.args else None)
    if capture is None and marker is None:
        raise ProxyError(f"Give codex_replay a capture, or mark the test with @pytest.mark.{_MARKER}.")
    path = Path(capture) if capture is not None else _cassette_of(request, name)
    is_pinned = options.get("codex_record_mode") == "none"  # as for a cassette that was written by hand
    if (chosen := request.config.getoption("codex_record")) and path.suffix == lines.SUFFIX and not is_pinned:
        options["codex_record_mode"] = chosen
    mode = options.get("codex_record_mode", "none")
    is_live = mode in ("new", "all") or (mode == "once" and not path.exists())
    test = os.path.relpath(request.path, request.config.invocation_params.dir)
    again = shlex.join(["pytest", "::".join([test, *request.node.nodeid.split("::", 1)[1:]])])
    return ReplayProxy(
        options={"codex_replay": path, **(_LIVE if is_live else {}), **options},
        home=default_path().parent if is_live else None,
        env={} if is_pinned else {history.RECORDS_AGAIN: f"{again} --codex-record={{mode}}"},
    )


def _cassette_of(request: pytest.FixtureRequest, name: str | None) -> Path:
    """Return a test's cassette. Characters that no file name takes are spelled as in a URL, so none is shared."""
    own = request.node.nodeid.partition("::")[2].replace("::", ".")
    name = name or re.sub(r'[<>:"/\\|?*%\x00-\x1f]', lambda match: f"%{ord(match[0]):02X}", own)
    return request.path.parent / "cassettes" / request.path.stem / (name.removesuffix(lines.SUFFIX) + lines.SUFFIX)
