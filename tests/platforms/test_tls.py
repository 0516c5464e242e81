"""Faults in dialling, which each system words its own way, and truststore, which Windows and macOS use."""

import asyncio
import contextlib
import socket
import ssl

import httpx
import pytest
import truststore

from mitmcodex.accounts.login import Login
from mitmcodex.accounts.refresh import Refresher, RefreshFailed
from mitmcodex.protocol.errors import Failure
from mitmcodex.testing import FakeBackend
from mitmcodex.testing.codex import NOWHERE
from mitmcodex.upstream import network
from tests.platforms.wine import is_wine
from tests.support import server_tls


@pytest.fixture(autouse=True)
def with_truststore(monkeypatch):
    monkeypatch.setattr(network, "_system_context", lambda: truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    if is_wine():  # Wine 8 refuses the last field of a structure that truststore passes, and leaves at zero
        windows = truststore._windows
        config, sizeof = windows.CERT_CHAIN_ENGINE_CONFIG, windows.sizeof
        monkeypatch.setattr(
            windows, "sizeof", lambda each: config.dwExclusiveFlags.offset if type(each) is config else sizeof(each)
        )


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A backend behind a company's CA, and that CA's file."""
    context, ca_file = server_tls(tmp_path_factory.mktemp("tls"))
    with FakeBackend(tls=context) as backend:
        yield backend, str(ca_file)


async def status_of(outside, url):
    async with contextlib.aclosing(outside.transport()) as transport, httpx.AsyncClient(transport=transport) as client:
        return (await client.get(f"{url}/backend-api/codex/models", timeout=60)).status_code


async def test_a_refused_connection_is_called_that():
    with pytest.raises(Failure, match=r"\(Connection refused\)"):
        await status_of(network.Network(), NOWHERE)


async def test_an_untrusted_certificate_is_named_for_a_turn_and_for_a_refresh(secure, tmp_path):
    backend, _ = secure
    with pytest.raises(Failure, match=r"certificate of 127\.0\.0\.1 is not trusted"):
        await status_of(network.Network(), backend.url)
    refresher = Refresher(tmp_path / "accounts.db", backend.url, network.Network().blocking_client)
    with pytest.raises(RefreshFailed, match="certificate is not trusted"):
        refresher._exchange(Login(backend.account("a").auth_json()), "")


def test_the_systems_own_words_for_an_untrusted_certificate_do_not_matter(backend, tmp_path):
    def refuse(request):
        raise httpx.ConnectError("") from ssl.SSLCertVerificationError("Die Zertifikatkette endete unerwartet.")

    refresher = Refresher(tmp_path / "db", NOWHERE, lambda: httpx.Client(transport=httpx.MockTransport(refuse)))
    with pytest.raises(RefreshFailed, match="certificate is not trusted"):
        refresher._exchange(Login(backend.account("a").auth_json()), "")


async def test_a_refresh_that_stalls_in_its_handshake_holds_up_no_turn(secure):
    backend, ca_file = secure
    outside = network.Network(ca_file=ca_file)
    with socket.create_server(("127.0.0.1", 0)) as silent, outside.blocking_client() as client:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        refresh = asyncio.get_running_loop().run_in_executor(None, lambda: client.post(url, timeout=60))
        with silent.accept()[0] as stalled:
            assert stalled.recv(1)  # the handshake has begun
            assert await status_of(outside, backend.url) == 401
        with pytest.raises(httpx.ConnectError):  # and no timeout, so it was still waiting
            await refresh
