import json
import threading

import pytest

from mitmcodex.conversation import prices as price_table
from mitmcodex.plugins.settings import PluginConfigError
from mitmcodex.testing import ScriptedClient
from tests.plugins.support import call, configured, run, stream_of, user
from tests.plugins.threads import Thread, tool
from tests.usage import written


async def test_each_turn_gets_a_line_and_a_priced_one_its_cost(tmp_path):
    prices = "prices = {'gpt-5.5' = {input = 2, cached = 0.5, output = 10}}"
    chain = configured(tmp_path, f"[inference-parser]\nfile = 'turns.jsonl'\n{prices}")
    await run(chain, [user("hi")], stream_of(call(1)))
    await run(chain, [user("hi")], model="unpriced\u2028")
    await run(chain, [user("hi")], [{"type": "error", "status": 400, "error": {"message": "No."}}])
    priced, unpriced, failed = map(json.loads, (tmp_path / "turns.jsonl").read_text(encoding="ascii").splitlines())
    assert priced["tokens"] == {"input": 1000, "cached": 400, "output": 50, "reasoning": 0, "cache_write": 0}
    assert (priced["cost"], priced["tool_calls"]) == (0.0019, [{"id": "call_1", "name": "exec_command"}])
    assert (unpriced["cost"], failed["outcome"], failed["tokens"]) == (None, "failed", None)


async def test_it_adds_to_its_own_log_and_to_no_other_file(tmp_path):
    for _ in range(2):
        await run(configured(tmp_path, "[inference-parser]\nfile = 'log'"), [user("hi")])
    assert (tmp_path / "log").read_bytes().count(b"\n") == 2
    (tmp_path / "log").write_bytes(b'{"mitmcodex":"recording","version":1}\n')
    with pytest.raises(PluginConfigError, match="log is not a log of this plugin's"):
        configured(tmp_path, "[inference-parser]\nfile = 'log'")


async def test_a_turn_costs_what_usage_says_and_is_priced_off_the_event_loop(tmp_path, monkeypatch):
    threads, look_up = [], price_table._schedule
    monkeypatch.setattr(price_table, "SCHEDULES", {})
    monkeypatch.setattr(
        price_table, "_schedule", lambda *key: threads.append(threading.current_thread()) or look_up(*key)
    )
    chain = configured(tmp_path, "[inference-parser]\nfile = 'turns.jsonl'\ntimeout = 60")
    stream = stream_of(call(1))
    stream[-1]["response"]["model"] = "gpt-5.5"
    started = (await run(chain, [user("hi")], stream, model="an-alias")).turn.started_at
    assert threads
    assert threading.current_thread() not in threads
    same = written.turn(1, 1000, 400, out=50, at=started - written.NOON, model="an-alias", answered_by="gpt-5.5")
    [total] = written.figures(written.recording(tmp_path / "run.jsonl", same))
    assert json.loads((tmp_path / "turns.jsonl").read_text(encoding="ascii"))["cost"] == total["cost"] > 0


async def test_a_line_names_its_prompt_and_each_action_is_logged_once(tmp_path):
    prices = "prices = {'gpt-5.5' = {input = 2, output = 10}}"
    main = Thread(configured(tmp_path, f"[budget]\nturns = 1\n[inference-parser]\nfile = 'log'\n{prices}")).type()
    await main.does("ls")
    assert await main.does()
    await main.type().ask()
    child = main.spawn("child")
    child.items[:0] = [spawn := tool("spawn_agent"), ScriptedClient.tool_output(spawn, "aborted")]
    await child.ask()
    first, denied, second, of_child = lines = list(map(json.loads, (tmp_path / "log").read_bytes().splitlines()))
    assert first["prompt"] == denied["prompt"] != second["prompt"] == of_child["prompt"]
    assert [[action["exit_code"] for action in line["actions"]] for line in lines] == [[], [0], [], []]
    assert "would pass turns = 1" in denied["verdicts"][0]["reason"] and of_child["parent_thread"] == "main"


async def test_a_file_that_cannot_be_written_does_not_deny(tmp_path):
    chain = configured(tmp_path, "[inference-parser]\nfile = 'log'")
    (tmp_path / "log").unlink()
    (tmp_path / "log").mkdir()
    result = await run(chain, [user("hi")])
    assert (result.turn.outcome, result.verdicts[0][0]) == ("completed", "error")
