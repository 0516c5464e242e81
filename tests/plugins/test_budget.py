import ast
import asyncio
import json

import pytest
from click.testing import CliRunner

from mitmcodex.cli.main import main
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.builtin import bounds
from mitmcodex.plugins.loading import load_chain
from mitmcodex.plugins.settings import PluginConfigError
from mitmcodex.protocol.credentials import Credentials
from tests.plugins.support import KEY, Run, assistant, configured, stream_of, user
from tests.plugins.threads import Thread, command, printed, tool
from tests.support import ROOT

SERVER_ERROR = [{"type": "error", "status": 500, "error": {"message": "Oops."}}]
PRICES = "prices = {'gpt-5.5' = {input = 100, output = 0}}"


@pytest.fixture
def budgeted(tmp_path):
    return lambda settings="", **thread: Thread(configured(tmp_path, f"[budget]\n{settings}"), **thread).type()


@pytest.mark.parametrize("thread", ["main", ""])
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("turns = 3", "the next turn would pass turns = 3. This prompt has used 30,300 tokens in 3 turns"),
        ("tokens = '40k'", "would pass tokens = 40,000. This prompt has used 30,300 tokens in 3 turns"),
        (f"cost = 3.5\n{PRICES}", "would pass cost = $3.50. This prompt has used 30,300 tokens ($3.00) in 3 turns"),
    ],
)
async def test_the_turn_that_would_pass_a_bound_is_not_sent_and_each_message_starts_afresh(
    budgeted, settings, said, thread
):
    thread = budgeted(settings, id=thread)
    for _ in range(3):
        sent, denial = await thread.runs_until_stopped()
        assert sent == 3 and said in denial and "Send another message" in denial and "Esc" not in denial
        assert (await thread.ask()).sent is None
        thread.type()


async def test_a_large_output_is_counted_before_it_is_sent_and_an_image_is_not_counted_by_its_bytes(budgeted):
    thread = budgeted("tokens = 50_000")
    await thread.does(output=[{"type": "input_image", "image_url": "data:image/png;base64," + "A" * 400_000}])
    assert await thread.does(output=printed("word " * 30_000)) is None
    assert "the next turn, of about 47," in await thread.does()


async def test_what_the_user_asks_for_is_sent_however_small_the_budget(budgeted):
    thread = budgeted("tokens = 1000")
    assert (await thread.runs_until_stopped())[0] == 1
    thread.items.append(user("A steer, within the same turn of Codex's"))
    assert (await thread.runs_until_stopped())[0] == 1
    summary = {"type": "compaction", "encrypted_content": "x"}
    assert (await thread.begin().ask(summary, request_kind="compaction")).denial is None
    thread.items = [user("Go"), summary, user("The message that the compaction made room for")]
    assert (await thread.runs_until_stopped())[0] == 1
    review = Thread(thread.chain, "review", facts={"parent_thread_id": "main"}).type("Review this")
    assert (await review.runs_until_stopped())[0] == 1


@pytest.mark.parametrize("thread", ["main", ""])
@pytest.mark.parametrize(
    "summary",
    [{"type": "compaction", "encrypted_content": "x"}, user("Another language model started to solve this problem")],
)
async def test_a_compaction_within_a_prompt_does_not_renew_the_budget(budgeted, summary, thread):
    thread = budgeted("turns = 4", id=thread)
    await thread.does()
    await thread.ask(request_kind="compaction")
    thread.items = [user("Go"), summary]
    assert (await thread.runs_until_stopped())[0] == 2


async def test_a_goal_has_one_budget_until_the_user_sets_or_resumes_it(budgeted):
    thread = budgeted("turns = 3")
    await thread.ask()
    thread.facts["turn_trigger"] = "goal"
    thread.items.append({"type": "function_call_output", "output": "The objective"})
    nudge = {"type": "message", "role": "developer", "content": "Keep working on the goal."}
    for kind in "turn", "compaction":
        denials = [bool((await thread.begin(nudge).ask(request_kind=kind)).denial) for _ in range(4)]
        assert denials == [False, False, False, True]


async def test_a_retry_counts_once_and_renews_nothing(budgeted):
    thread = budgeted("turns = 4\nrepeats = 4")
    for _ in range(4):
        for _ in range(3):
            assert (await thread.ask(stream=SERVER_ERROR)).turn.outcome == "failed"
        assert await thread.does("ls") is None
    assert "40,400 tokens in 4 turns, and the same action ran 4 times" in await thread.does()


async def test_subagents_at_any_depth_share_the_budget_of_the_prompt_that_started_them(budgeted):
    main = budgeted("turns = 4")
    await main.does()
    await (child := main.spawn("child")).does()
    sent, denial = await child.spawn("grandchild").runs_until_stopped()
    assert sent == 2 and "start no others" in denial
    assert "turns = 4" in await main.does()
    assert await main.type().does() is None
    assert "turns = 4" in await child.does()
    assert (await child.begin(user("A new task")).runs_until_stopped())[0] == 3


async def test_turns_under_way_count(budgeted):
    main, answering = budgeted("turns = 4"), asyncio.Event()
    await main.does()

    class Slow(Run):
        async def respond(self, request, credentials):
            await answering.wait()
            return await super().respond(request, credentials)

    runs = [Slow(main.spawn(f"child-{number}").request(), stream_of(assistant("Done."))) for number in range(8)]
    ends = [Pipeline(run, main.chain).run(run.turn, Credentials(), CancelScope(), run, None) for run in runs]
    for count, end in enumerate(asyncio.as_completed(ends), 1):
        await asyncio.wait_for(end, 20)
        if count == 5:
            answering.set()
    assert sorted(run.turn.outcome for run in runs) == ["completed"] * 3 + ["denied"] * 5


async def test_clients_without_threads_have_a_budget_each_even_for_the_same_message(budgeted):
    one = budgeted("turns = 3", id="")
    other = Thread(one.chain, "").type()
    denials = [bool(await thread.does()) for _ in range(4) for thread in (one, other)]
    assert denials == [False] * 6 + [True] * 2


async def test_a_cost_bound_refuses_a_model_without_a_price_but_lets_codex_review_a_command(budgeted):
    thread = budgeted("cost = '$5'\ntimeout = 120", model="homemade")
    assert "the model homemade has no price" in (denial := await thread.does()) and "`prices`" in denial
    thread.model = "gpt-5.5"
    assert await thread.type().does() is None
    (guardian := thread.spawn("guardian")).model = "codex-auto-review"
    assert [action for action, _ in (await guardian.ask()).verdicts] == ["skip"]


async def test_the_same_command_is_stopped_by_default_though_its_timings_differ(budgeted):
    thread = budgeted()
    for number in range(6):
        assert await thread.does("pytest -q", printed(f"1 failed in 0.{number}s", 1)) is None
    denial = await thread.does()
    assert "repeats = 6" in denial and "ran 6 times in a row with the same result: `pytest -q`" in denial
    assert (await thread.type().runs_until_stopped("pytest -q"))[0] == 6


async def test_a_cycle_is_stopped_and_named(budgeted):
    thread = budgeted("repeats = 3")
    assert [await thread.does(text) for text in ["make", "git diff", "cat log"] * 3] == [None] * 9
    assert "a cycle of 3 actions ran 3 times in a row with the same result: `make`, then `git" in await thread.does()


def script(*commands, pause=None):
    lines = [f"await new Promise(done => setTimeout(done, {pause}));"] if pause else []
    lines += [f"text((await tools.exec_command({{cmd: {json.dumps(each)}}})).output);" for each in commands]
    return {"type": "custom_tool_call", "call_id": command("")["call_id"], "name": "exec", "input": "\n".join(lines)}


def script_output(text):
    return [
        {"type": "input_text", "text": part} for part in ("Script completed\nWall time 0.1 seconds\nOutput:\n", text)
    ]


def poll(output="", code=None):
    return tool("write_stdin", session_id=7, chars=""), printed(output, code)


@pytest.mark.parametrize(
    "steps",
    [
        lambda number: [("curl status", printed(f"{number} of 9 done"))],
        lambda number: [(f"patch {number}", None), ("pytest", None)],
        lambda number: [(script("ls", "wc -l log"), script_output(f"{number} log"))],
        lambda number: [poll() if number else ("make", printed("", None))],
        lambda number: [poll() if number else ("make", printed("", None)), ("tail -1 log", None)],
        lambda number: [("sleep 30 && gh run view", None)],
        lambda number: [(tool("wait_agent", "collaboration"), "timed out"), (tool("list_agents"), "running")],
        lambda number: [(script("gh run view", pause=["30_000", "30 * 1000"][number // 3]), script_output("queued"))],
        lambda number: [("sleep 60", printed("", None))],
    ],
    ids=["progress", "edits", "a script", "polls", "looks between polls", "sleep", "wait_agent", "timer", "long sleep"],
)
async def test_progress_and_waiting_are_no_repeats(budgeted, steps):
    thread = budgeted("repeats = 3")
    assert not any([await thread.does(*step) for number in range(6) for step in steps(number)])


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [("make", printed("", None)), poll(), poll("error", 2)],
        lambda: [(script("ls", "pwd"), script_output("same"))],
        lambda: [("sleep 0.1; ls", None)],
        lambda: [(tool("view_image", path="a.png"), "unable to locate image")],
        lambda: [("npm run dev", printed("listening", None))],
        lambda: [(script("ls", pause=100), script_output("same"))],
    ],
    ids=["a slow command", "a script", "a short sleep", "a tool", "a command that never ends", "a short timer"],
)
async def test_any_kind_of_action_can_repeat(budgeted, steps):
    thread = budgeted("repeats = 3")
    assert not any([await thread.does(*step) for _ in range(3) for step in steps()])
    assert "repeats = 3" in await thread.does()


async def test_a_looping_subagent_is_stopped_alone_and_can_be_given_another_task(budgeted):
    main = budgeted("repeats = 2")
    await main.does("ls")
    child = main.spawn("child")
    assert (await child.runs_until_stopped("ls"))[0] == 2
    assert await main.does() is None
    assert await child.begin({"type": "agent_message", "content": []}).does() is None


async def test_observing_warns_once_for_a_prompt_and_sends_every_turn(budgeted, caplog):
    thread = budgeted("repeats = 2\nmode = 'observe'")
    assert not any([await thread.does("cat private.txt") for _ in range(5)])
    [warning] = caplog.messages
    assert "budget only observes" in warning and "repeats = 2" in warning and "private" not in warning
    [verdict] = (await thread.ask()).turn.verdicts
    assert (verdict.action, verdict.enforced) == ("deny", False) and "50,500 tokens in 5 turns" in verdict.reason


async def test_a_capture_keeps_all_text_of_a_stopped_turn_except_what_a_later_guard_takes_out(tmp_path):
    thread = Thread(configured(tmp_path, "[budget]\nrepeats = 2")).type()
    await thread.runs_until_stopped("ls")
    assert (turn := (await thread.ask()).turn).kept is turn
    thread = Thread(configured(tmp_path, "[budget]\nrepeats = 2\n[leak-guard]")).type()
    await thread.runs_until_stopped(f"x {KEY}")
    kept = (await thread.ask()).turn.kept
    assert "`x [REDACTED" in kept.failure.message and KEY not in repr(kept.verdicts)


@pytest.mark.parametrize(
    ("spellings", "meant"),
    [
        (
            ["2M", "2m", "2,000,000", "2_000_000", "2000000", "2000k", " 2 M tokens", "2e6", "2 million"],
            ("tokens", 2e6),
        ),
        (["500k", "0.5M", ".5m"], ("tokens", 500_000)),
        (["4.1M"], ("tokens", 4_100_000)),
        (["$5", "5$", "5usd", "USD 5", "$5.00", "'$5'", "5 dollars"], ("cost", 5)),
        (["$1,500", "$1.5k"], ("cost", 1500)),
        (["40 turns"], ("turns", 40)),
    ],
)
def test_a_budget_is_read_as_people_type_it(spellings, meant):
    assert {bounds.typed(text) for text in spellings} == {meant}


@pytest.mark.parametrize("text", ["", "5", "0", ".50", "500", "--", "$0", "-2M", "$1,50", "2,5M", "5€", "2MB", "nan"])
def test_run_refuses_a_budget_that_is_unclear_before_it_starts_anything(text):
    done = CliRunner().invoke(main, ["run", "--budget", text, "no-such-program"])
    assert done.exit_code == 2 and "2M" in done.stderr and "single quotes" in done.stderr


@pytest.mark.parametrize(
    "line", ["turns = 0", "turns = 1.5", "tokens = '$5'", "cost = '2M tokens'", "cost = inf", "repeats = 1"]
)
def test_a_bound_that_makes_no_sense_stops_start_up(tmp_path, line):
    with pytest.raises(PluginConfigError, match=f"budget: {line.split()[0]} cannot be"):
        configured(tmp_path, f"[budget]\n{line}")


async def test_a_typed_budget_is_enforced_and_joins_the_table(tmp_path):
    toml = "[budget]\nmode = 'off'\ntokens = 1000\nturns = 2"
    assert (await Thread(configured(tmp_path, toml, budget=["2M"])).type().runs_until_stopped())[0] == 2
    large = Thread(load_chain([], budget=["200M"]), tokens=40_000_000).type()
    assert (await large.runs_until_stopped())[0] == 4


def test_budget_and_the_audit_trail_use_only_the_public_api():
    folder = ROOT / "addon/mitmcodex/plugins/builtin"
    names = ["budget", "bounds", "repeats", "otel", "otel_export", "otel_spans", "audit_facts", "inference_parser"]
    nodes = [node for name in names for node in ast.walk(ast.parse((folder / f"{name}.py").read_bytes()))]
    ours = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "mitmcodex" in node.module}
    public = "mitmcodex.plugins"
    assert ours <= {public, f"{public}.builtin", *(f"{public}.builtin.{name}" for name in names)}
