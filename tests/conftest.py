import contextlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from mitmcodex.testing import Codex, FakeBackend, Proxy, ScriptedClient, find_codex
from tests.support import ROOT, SCRIPT, need

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup; unlike that, a handler is not inherited
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """No test touches the user's accounts or Codex, or goes through the user's proxy."""
    monkeypatch.setenv("MITMCODEX_HOME", str(tmp_path / "mitmcodex-home"))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex-home"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def backend():
    with FakeBackend() as running:
        yield running
    assert running.rejections == []


@pytest.fixture
def me(backend):
    """The client's own login."""
    return backend.account("me")


@pytest.fixture
def start_proxy(backend, tmp_path):
    """start_proxy(*mitmdump_arguments, **options) runs `mitmdump -s addon/codex.py` on the test's MITMCODEX_HOME."""
    started = []
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            proxy = Proxy(backend, options, arguments=arguments, home=tmp_path / "mitmcodex-home", script=SCRIPT)
            started.append(stack.enter_context(proxy))
            return proxy

        yield start
    for proxy in started:
        assert "Traceback" not in proxy.output, proxy.output
        for account in backend.accounts:
            assert not any(secret in proxy.output for secret in account.issued)


@pytest.fixture
def proxy(start_proxy):
    return start_proxy()


@pytest.fixture
def connect(me, cleanup):
    """connect(proxy, **client_options) gives a scripted client with the login `me`."""

    def make(proxy, headers=None, **options):
        return cleanup.enter_context(ScriptedClient(proxy.base_url, {**me.headers, **(headers or {})}, **options))

    return make


@pytest.fixture
def client(proxy, connect):
    return connect(proxy)


@pytest.fixture
def newest_codex(monkeypatch):
    newest = next(ROOT.glob(".tools/codex/node_modules/@openai/codex-*/vendor/*/bin/codex"), None)
    monkeypatch.setenv("MITMCODEX_CODEX", str(need("The newest Codex (npm @openai/codex)", newest)))
    return newest


@pytest.fixture(params=["pypi-codex", "newest-codex"])
def real_codex(request, monkeypatch):
    """Runs the test with each Codex: the pinned one from PyPI, and the newest, which scripts/install-tools gets."""
    if request.param == "newest-codex":
        return request.getfixturevalue("newest_codex")
    monkeypatch.delenv("MITMCODEX_CODEX", raising=False)
    return need("Codex (openai-codex-cli-bin)", find_codex())


@pytest.fixture
def start_codex(backend, me, cleanup, real_codex):
    """start_codex(proxy, **codex_options) gives real Codex with the login `me`."""
    return lambda proxy, **options: cleanup.enter_context(Codex(proxy.base_url, backend, me, **options))
