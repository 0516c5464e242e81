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

# Under nohup. Unlike an ignored signal, a handler is not inherited.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

NEWEST_CODEX = next(ROOT.glob(".tools/codex/node_modules/@openai/codex-*/vendor/*/bin/codex"), None)
ON_BOTH_VERSIONS = ("tests.mitm.serve.", "tests.launch.test_real_codex", "tests.playback.", "tests.captures.")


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
    monkeypatch.setenv("MITMCODEX_CODEX", str(need("The newest Codex (npm @openai/codex)", NEWEST_CODEX)))
    return NEWEST_CODEX


def pytest_collection_modifyitems(items):
    """Where Codex only supplies the traffic, one version is enough. Two would take CI close to its time limit."""

    def version(item):
        return item.callspec.params.get("real_codex") if hasattr(item, "callspec") else None

    on_newest = {item.function for item in items if NEWEST_CODEX and version(item) == "newest-codex"}
    spared = {test for test in on_newest if not test.__module__.startswith(ON_BOTH_VERSIONS)}
    items[:] = [item for item in items if not (version(item) == "pypi-codex" and item.function in spared)]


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
