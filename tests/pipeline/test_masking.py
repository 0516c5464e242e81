"""Whatever quotes a token on its way back is masked before anyone sees it."""

import asyncio
import itertools
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.pipeline.answer import Download
from mitmcodex.pipeline.masking import Masked
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.request import Request
from mitmcodex.testing import Reply, ScriptedClient
from tests.support import mitmcodex
from tests.support.flowfiles import create, post, save


@pytest.mark.parametrize("mode", ["bridge", "relay", "decline"])
def test_no_status_or_transport_lets_a_token_through(start_proxy, connect, backend, tmp_path, mode):
    backend.websockets = True
    proxy = start_proxy("-w", tmp_path / "out", codex_websockets=mode)
    proxy.add_account(account := backend.account("pooled"))
    token, client, seen = account.access_token, connect(proxy), []
    page = f"<p>{'Sign in again. ' * 16}You sent {token}"  # a message is cut in the middle of it
    replies = [Reply(headers={"content-type": "text/html"}, events=[page.encode()])] if mode != "relay" else []
    replies += [
        Reply(status=302, body=page, headers={"location": f"/login?token={token}"}),
        Reply(headers={"openai-model": token, "x-debug": token}),
        Reply(events=[{"type": "response.metadata", "metadata": {"echo": token}}, {"type": "error", "message": token}]),
        Reply.error(400, f"Bad {token}", {"x-request-id": token}, param=token),
    ]
    for reply in replies:
        backend.script(reply)
        exchange = client.post([client.user("hi")]) if mode == "decline" else client.ask("hi")
        seen.append(json.dumps([exchange.events, dict(exchange.headers)]))
    backend.routes["/backend-api/codex/models"] = lambda request: Reply(body=page, headers={"x-debug": token})
    listed = httpx.get(f"{proxy.base_url}/models")
    proxy.stop()
    assert "[masked]" in seen[-1]
    assert (listed.headers["x-debug"], listed.text.endswith("You sent [masked]")) == ("[masked]", True)
    assert token[:24] not in "".join([*seen, proxy.output, (tmp_path / "out").read_text(encoding="latin-1")])


def test_the_models_own_words_are_left_alone(client, backend, me):
    backend.script(Reply(text=me.access_token))
    assert client.ask("hi").text == me.access_token


@given(st.lists(st.integers(0, 60), max_size=6), st.sampled_from([b"", b" ", b"\n", b"x"]))
def test_a_body_may_be_split_anywhere(cuts, gap):
    body = gap.join([b"start", b"secret-token-1", b"session-cookie", b"end"])
    places = [0, *sorted(cuts), len(body) + 60]

    class Splitting:
        async def fetch(self, request, credentials):
            async def chunks():
                for start, end in itertools.pairwise(places):
                    yield body[start:end]

            return Download(200, {}, chunks())

    async def read():
        credentials = Credentials({"authorization": "Bearer secret-token-1", "cookie": "a=b; id=session-cookie"})
        return await (await Masked(Splitting()).fetch(Request(), credentials)).read(1000)

    assert asyncio.run(read()) == gap.join([b"start", b"[masked]", b"[masked]", b"end"])


def test_an_attestation_is_a_credential(start_proxy, backend, me, tmp_path):
    proofs = {"x-oai-attestation": "attested-0123456789", "x-openai-actor-authorization": "Bearer actor-0123456789"}
    proxy = start_proxy("-w", tmp_path / "out")
    with ScriptedClient(proxy.base_url, me.headers | proofs) as client:
        client.ask("own login")
        proxy.add_account(backend.account("pooled"))
        client.ask("the pool")
    proxy.stop()
    assert [proofs.items() & turn.headers.items() for turn in backend.turns] == [set(proofs.items()), set()]
    assert b"0123456789" not in (tmp_path / "out").read_bytes()
    stock = save(tmp_path / "stock", post(create("hi"), headers=proofs))
    assert mitmcodex("scrub", stock, tmp_path / "clean").returncode == 0
    assert b"0123456789" not in (tmp_path / "clean").read_bytes()
