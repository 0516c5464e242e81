"""`codex_keep`, in the real mitmweb."""

import pytest

from mitmcodex.testing import ProxyError, ScriptedClient
from tests.support import eventually, write_addon
from tests.support.screens import Web

AS_THE_USER = """
from mitmproxy import ctx

def request(flow):
    if b"Mark me" in flow.request.content and b"Grow" not in flow.request.content:
        flow.marked = ":default:"
    if b"Shrink" in flow.request.content:
        ctx.options.codex_keep = "1k"
    if b"Unmark" in flow.request.content:
        for other in ctx.master.commands.execute("view.flows.resolve @marked"):
            other.marked = ""
"""


def comments(web):
    """Each flow as its thread and turn."""
    return [" ".join(flow["comment"].split(" | ")[:2]).removeprefix("thread ") for flow in web.flows()]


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


def test_the_limit_can_be_set_while_running(backend, me, tmp_path):
    web = Web(backend, tmp_path, *write_addon(tmp_path, AS_THE_USER), codex_keep="all")
    with web, ScriptedClient(web.base_url, me.headers, thread="t") as client:
        for _ in range(3):
            client.ask("Hello")
        assert len(web.turns()) == 3
        client.ask("Shrink")
        assert comments(web) == ["socket of thread t", "t turn 4"]


def test_a_bad_size_is_explained(start_proxy):
    with pytest.raises(ProxyError, match=r"codex_keep is 'lots'. Give a size .* Or give all") as raised:
        start_proxy(codex_keep="lots")
    assert "Traceback" not in str(raised.value)
