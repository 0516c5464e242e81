"""The real Codex binary. It hides faults by retrying, so each test also counts its sockets and retries."""

import json
import socket

import pytest

from mitmcodex.testing import Codex, Reply
from tests.support import eventually

MODELS = pytest.mark.parametrize("model", [None, "gpt-5.5"], ids=["lite", "classic"])


def typed(seen):
    """The conversation from the first message that the user typed."""
    kinds = [i.get("internal_chat_message_metadata_passthrough", {}).get("content_item_kinds") for i in seen.items]
    return seen.types[kinds.index(["user.text"]) :]


@MODELS
def test_a_tool_call_and_a_follow_up_on_one_socket(proxy, backend, start_codex, model):
    proxy.add_account(backend.account("pooled"))
    codex = start_codex(proxy, model=model)
    assert codex.ask("Run echo héllo").answer == "It printed: héllo"
    assert codex.ask("And?").answer == "You said: And?"
    call = "function_call" if model else "custom_tool_call"
    assert typed(backend.turns[-1]) == [
        "message",
        "reasoning",
        call,
        f"{call}_output",
        "reasoning",
        "message",
        "message",
    ]
    assert [(turn.account, turn.transport) for turn in backend.turns] == [("pooled", "https")] * 3
    assert (codex.sockets, codex.retries) == (1, 0)
    assert {r.account for r in backend.requests if "/models" in r.path} == {"pooled"}


def test_as_a_forward_proxy_with_tls_it_never_dials_the_host(start_proxy, backend, me, cleanup, start_codex):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    origin = f"https://localhost:{listener.getsockname()[1]}"
    for mode in ("bridge", "decline"):
        proxy = start_proxy(codex_hosts="localhost", codex_websockets=mode)
        env = {"HTTPS_PROXY": proxy.url, "CODEX_CA_CERTIFICATE": str(proxy.ca_file)}
        with Codex(f"{origin}/backend-api/codex", backend, me, env=env) as codex:
            assert codex.ask("Run echo hello").answer == "It printed: hello"
            assert codex.ask("And?").status == "completed"
            assert (codex.sockets, codex.retries) == (int(mode == "bridge"), 0)
    assert len(backend.turns) == 6
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_codex_exec_with_an_api_key(proxy, backend, start_codex):
    with Codex(f"{proxy.url}/v1", backend, backend.account("key", api_key=True)) as codex:
        assert codex.exec("Run echo hello").stdout.strip() == "It printed: hello"
        assert (codex.sockets, codex.retries) == (1, 0)
    assert {(turn.path, turn.account) for turn in backend.turns} == {("/v1/responses", "key")}


def test_steering_interrupts_the_answer_and_carries_on(proxy, backend, start_codex):
    backend.script(Reply(text="Once upon a time", pause_after=5))
    codex = start_codex(proxy, config={"features.instant_interrupt": True})
    codex.start("Tell a story")
    codex.wait_for("item/agentMessage/delta")
    codex.steer("Shorter")
    assert codex.finish().answer.endswith("You said: Shorter")
    assert typed(backend.turns[-1]) == ["message", "reasoning", "message"]
    assert (codex.sockets, codex.retries) == (1, 0)


def test_esc_cancels_the_backend(proxy, backend, start_codex):
    backend.script(Reply(text="Once upon a time", pause_after=5))
    codex = start_codex(proxy)
    codex.start("Tell a story")
    codex.wait_for("item/agentMessage/delta")
    codex.interrupt()
    assert codex.finish().status == "interrupted"
    assert codex.ask("Never mind").answer == "You said: Never mind"
    assert backend.turns[0].hung_up.wait(10)
    assert codex.retries == 0


def test_compaction_replaces_the_history(proxy, backend, start_codex):
    codex = start_codex(proxy)
    codex.ask("Run echo hello")
    assert codex.compact().status == "completed"
    codex.ask("And?")
    codex.ask("More?")
    assert backend.turns[2].types[-1] == "compaction_trigger"
    assert "compaction" in backend.turns[-1].types
    assert "custom_tool_call" not in backend.turns[-1].types
    assert (codex.sockets, codex.retries) == (1, 0)


def test_a_subagent_has_its_own_socket_and_its_parents_account(proxy, backend, start_codex):
    for name in "ab":
        proxy.add_account(backend.account(name))
    arguments = json.dumps({"task_name": "child", "message": "Count to three."})
    spawn = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "namespace": "collaboration"}
    backend.script(Reply(items=[{**spawn, "name": "spawn_agent", "arguments": arguments}]))
    codex = start_codex(proxy)
    assert codex.ask("Delegate").status == "completed"
    child = eventually(lambda: [turn for turn in backend.turns if "x-openai-subagent" in turn.headers])[0]
    assert "Delegate" in child.texts
    assert child.headers["session-id"] == codex.thread != child.headers["thread-id"]
    assert {turn.account for turn in backend.turns} == {"a"}
    assert (codex.sockets, codex.retries) == (2, 0)


def test_keepalives_hold_off_codexs_idle_timer(start_proxy, backend, start_codex):
    proxy = start_proxy(codex_keepalive=1)
    provider = {"name": "p", "base_url": proxy.base_url, "supports_websockets": True, "requires_openai_auth": True}
    config = {f"model_providers.p.{key}": value for key, value in {**provider, "stream_idle_timeout_ms": 2500}.items()}
    backend.script(Reply(items=[], interval=2))  # four seconds before the first event can be passed on
    codex = start_codex(proxy, config={"model_provider": "p", **config})
    assert codex.ask("Think").status == "completed"
    assert (codex.sockets, codex.retries) == (1, 0)


@pytest.mark.parametrize("mode", ["bridge", "decline"])
def test_codex_retries_a_cut_stream_and_stops_on_a_limit(start_proxy, backend, start_codex, mode):
    codex = start_codex(start_proxy(codex_websockets=mode, codex_max_event="200k"))
    backend.script(Reply(cut_after=4))
    assert codex.ask("one").answer.endswith("You said: one")
    assert codex.retries == 1  # which also shows that the counter counts
    backend.script(Reply(text="x" * 300_000))
    assert "codex_max_event" in codex.ask("two").error
    assert codex.retries == 1
