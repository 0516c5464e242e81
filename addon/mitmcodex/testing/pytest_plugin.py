"""The `codex_replay` fixture. pytest finds it wherever mitmcodex is installed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from mitmcodex.testing.proxy import Proxy, ProxyError


@pytest.fixture
def codex_replay() -> Iterator[Callable[..., Proxy]]:
    """`codex_replay(capture, **options)` starts the proxy on a capture. Point Codex at its `base_url`.

    A request that the capture does not hold fails the test, even if the code under test hides the error.
    """
    started: list[Proxy] = []
    with contextlib.ExitStack() as running:

        def start(capture: str | os.PathLike[str], **options: object) -> Proxy:
            try:
                started.append(running.enter_context(Proxy(options={"codex_replay": Path(capture), **options})))
            except ProxyError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            return started[-1]

        yield start
    if missed := [proxy.output for proxy in started if "mitmcodex: replay miss:" in proxy.output]:
        pytest.fail("\n".join(missed), pytrace=False)
