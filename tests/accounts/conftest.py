"""Starting mitmdump takes longer than most of these tests, so a module shares one. Each test gets a new pool in it."""

import contextlib
import json

import httpx
import pytest

from mitmcodex.testing import Proxy
from tests.support import SCRIPT, write_addon

START_OVER = """
import os
from mitmproxy import ctx, http
from mitmcodex.accounts.pool import Pool
from mitmcodex.accounts.store import default_path
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.mitm.ui.log import notify, say

def request(flow):
    if flow.request.path == "/start-over":
        os.environ["MITMCODEX_HOME"], options = flow.request.json()
        codex = ctx.master.addons.get("codex")
        codex._pool.store.close()
        codex._pool = Pool(StoreCache(default_path()), say, notify)
        ctx.options.update(**options)
        flow.response = http.Response.make(204)
"""


class SharedProxy(Proxy):
    seen = 0

    @property
    def output(self):
        return super().output[self.seen :]

    def start_over(self, backend, home):
        self.home, self.seen = home, self.seen + len(self.output)
        with httpx.Client(proxy=self.url, timeout=30) as http:
            assert http.post(f"{backend.url}/start-over", content=json.dumps([str(home), backend.options])).is_success


@pytest.fixture(scope="module")
def running_proxy(tmp_path_factory):
    """Gives the module's proxy, or a new one after a test has killed it."""
    addon, started = write_addon(tmp_path_factory.mktemp("shared"), START_OVER), []
    with contextlib.ExitStack() as stack:

        def get():
            if not started or started[-1].process.poll() is not None:
                started.append(stack.enter_context(SharedProxy(arguments=addon, script=SCRIPT)))
            return started[-1]

        yield get


@pytest.fixture
def proxy(running_proxy, backend, tmp_path):
    shared = running_proxy()
    shared.start_over(backend, tmp_path / "mitmcodex-home")
    yield shared
    assert "Traceback" not in (output := shared.output), output
    assert not any(secret in output for account in backend.accounts for secret in account.issued)


@pytest.fixture
def enrol(proxy, backend):
    def add(name, priority=0, ceiling=100, allow_paid=False, **fields):
        account = backend.account(name, **fields)
        proxy.add_account(account, priority=priority, ceiling=ceiling, allow_paid=allow_paid)
        return account

    return add
