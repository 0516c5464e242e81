"""`codex_keep`, in the real mitmweb."""

import re

import pytest

from mitmcodex.testing import ProxyError, ScriptedClient
from tests.support import eventually, write_addon
from tests.support.screens import Web

AS_THE_USER = """
from mitmproxy import ctx
from mitmcodex.mitm.ui import retention

def request(flow):
    if b"Mark me" in flow.request.content and b"Grow" not in flow.request.content:
        flow.marked = ":default:"
    if b"Settle at once" in flow.request.content:
        retention.SETTLING = 0
    if b"Unmark" in flow.request.content:
        for other in ctx.master.commands.execute("view.flows.resolve @marked"):
            other.marked = ""
"""


def comments(web):
    """Each flow as its thread and turn."""
    return [re.sub(r"^(\w+) .*?\| (turn \d+) .*", r"\1 \2", flow["comment"]) for flow in web.flows()]


def test_old_flows_go_but_not_marked_open_or_loaded_ones(backend, me, start_proxy, connect, tmp_path):
    proxy = start_proxy("-w", tmp_path / "old.mitm")
    connect(proxy, thread="loaded").post([ScriptedClient.user("x" * 500_000)])
    proxy.stop()
    arguments = ["-r", tmp_path / "old.mitm", *write_addon(tmp_path, AS_THE_USER)]
    with Web(backend, tmp_path, *arguments, codex_keep="400k") as web:
        eventually(web.flows)
        with ScriptedClient(web.base_url, me.headers, thread="closed") as closed:
            closed.ask("Hello")
        web.api.get(f"{web.base_url}/models", headers=me.headers).raise_for_status()
        eventually(lambda: any(flow.get("websocket", {}).get("timestamp_end") for flow in web.flows()))
        assert len(web.flows()) == 4
        with ScriptedClient(web.base_url, me.headers, thread="open") as client:
            client.ask("Mark me")
            client.ask("Grow " + "x" * 100_000)
            for _ in range(6):
                assert client.ask("More").text == "You said: More"
            newest = ["open turn 6", "open turn 7", "open turn 8"]
            assert comments(web) == ["loaded turn 1", "socket of thread open", "open turn 1", *newest]
            client.ask("Unmark " + "x" * 500_000)
            assert comments(web) == ["loaded turn 1", "socket of thread open", "open turn 9"]
        assert backend.turns[-1].texts[0] == "Mark me"
        assert web.output.count("now drops its oldest flows (codex_keep=400k)") == 1


def test_the_limit_can_be_typed_in_while_running_and_a_comment_keeps_a_turn(backend, me, tmp_path):
    web = Web(backend, tmp_path, *write_addon(tmp_path, AS_THE_USER))
    with web, ScriptedClient(web.base_url, me.headers, thread="t") as client:
        client.ask("Hello")
        for typed in ("128", "12", "1", "1k", "1", "128g"):
            web.api.put("/options", json={"codex_keep": typed}).raise_for_status()
            client.ask("Hello")
        assert len(web.turns()) == 7
        web.api.put(f"/flows/{web.turns()[1]['id']}", json={"comment": "Mine"}).raise_for_status()
        client.ask("Settle at once")
        web.api.put("/options", json={"codex_keep": "128"})
        eventually(lambda: "ignores codex_keep=128. Add a unit" in web.output)
        assert len(web.flows()) == 9
        web.api.put("/options", json={"codex_keep": "1k"})
        eventually(lambda: comments(web) == ["socket of thread t", "Mine", "t turn 8"])


def test_a_bad_size_is_explained(start_proxy):
    with pytest.raises(ProxyError, match=r"codex_keep is 'lots'. Give a size .* Or give all") as raised:
        start_proxy(codex_keep="lots")
    assert "Traceback" not in str(raised.value)
