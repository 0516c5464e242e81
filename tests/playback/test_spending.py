"""Only what went to the backend counts as spent."""

import json

from mitmcodex.testing import Codex, Reply
from tests.support.recordings import HEADER, decoded, invoke


def total_of(path):
    rows = json.loads(invoke("usage", path, "--json").stdout)
    return sum(row["turns"] for row in rows), sum(row["input"] or 0 for row in rows)


def test_a_replay_compacts_where_it_did_and_adds_nothing_to_the_rollouts(
    backend, me, start_proxy, real_codex, tmp_path
):
    cassette, recording = tmp_path / "run.jsonl", tmp_path / "recording.jsonl"
    usage = {"input_tokens": 90_000, "output_tokens": 10, "total_tokens": 90_010}
    answer = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Full."}]}
    done = {"type": "response.output_item.done", "output_index": 0, "item": answer}
    backend.script(Reply(events=[done, {"type": "response.completed", "response": {"id": "resp_a", "usage": usage}}]))
    proxy = start_proxy(codex_replay=cassette, codex_record_mode="once", codex_record=recording)
    with Codex(
        proxy.base_url, backend, me, model="gpt-5.5", config={"model_auto_compact_token_limit": 50_000}
    ) as codex:

        def converse(proxy, *more):
            codex.new_thread()
            assert [codex.ask(prompt).error for prompt in ("Fill it", "Go on", *more)] == [None] * (2 + len(more))
            codex.stop()
            assert (proxy.stop(), codex.retries) == (0, 0)
            return total_of(codex.home / "sessions")

        spent, port = converse(proxy), ("--listen-port", str(proxy.port))
        assert (spent[0], spent[1] > 90_000, total_of(cassette)[1]) == (3, True, 0)
        assert converse(start_proxy(*port, codex_replay=recording)) == spent
        turns, tokens = converse(start_proxy(*port, codex_replay=cassette, codex_record_mode="new"), "And more")
        assert (turns, tokens > spent[1], len(backend.turns)) == (4, True, 4)


def test_the_count_that_an_older_cassette_kept_for_a_compaction_is_no_usage():
    usage = {"input": 24000, "cached": 0, "output": 0, "reasoning": 0}
    (turn,) = decoded(HEADER + json.dumps({"turn": "t1", "adds": [{"role": "user", "content": "Hi"}], "usage": usage}))
    assert (turn.meta.usage, turn.reply.response["usage"]["total_tokens"]) == (None, 24000)
