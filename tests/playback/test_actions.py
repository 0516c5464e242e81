"""Matching by how actions end, without a proxy. The outputs have the forms that Codex 0.177 gives them."""

import json

import pytest

from mitmcodex.captures import scrubbing
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.playback.cassette import Cassette
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.recorded import recorded_turns
from mitmcodex.playback.upstream import Playback
from mitmcodex.playback.writing import written
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.secrets.scrubber import Scrubber
from tests.support.recordings import by_hand, decoded


def call(name="exec_command", **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


def poll(session):
    return call("write_stdin", session_id=session, chars="")


def script(source):
    return {"type": "custom_tool_call", "name": "exec", "input": source}


def js(command, prints="r"):
    return f"{{const r = await tools.exec_command({{cmd: {json.dumps(command)}}}); text({prints});}}"


def exited(code, body=""):
    return f"Chunk ID: a1\nWall time: 0.1 seconds\nProcess exited with code {code}\nOutput:\n{body}"


def running(session, body=""):
    return f"Chunk ID: a1\nWall time: 10.0 seconds\nProcess running with session ID {session}\nOutput:\n{body}"


def result(output="", **facts):
    return json.dumps({"wall_time_seconds": 0.1, **facts, "output": output})


def printed(*texts, state="completed"):
    return [
        {"type": "input_text", "text": text} for text in (f"Script {state}\nWall time 0.1 seconds\nOutput:\n", *texts)
    ]


def listed(text):
    return {"role": "developer", "content": f"<command_sessions>{text}</command_sessions>"}


def answers_to(calls, results):
    """An output for each call, and then any other item."""
    pairs = zip(calls, results, strict=False)
    outputs = [{"type": f"{each['type']}_output", "call_id": each["call_id"], "output": text} for each, text in pairs]
    return [*outputs, *results[len(calls) :]]


def conversation(*steps, first=1, says="Done."):
    """The lines of a recording. Each step is a call, or a list of them, and what came back."""
    lines, adds = [], [{"role": "user", "content": "Go"}]
    for number, (calls, *results) in enumerate([*steps, ([],)], first):
        calls = calls if isinstance(calls, list) else [calls]
        calls = [each | {"call_id": f"call_{number}_{place}"} for place, each in enumerate(calls)]
        extends = {"extends": number - 1} if lines else {}
        output = calls or [{"role": "assistant", "content": says}]
        lines.append({"thread": f"t{first}", **extends, "adds": adds, "output": output})
        adds = answers_to(calls, results)
    return lines


class Replay:
    """Plays Codex's part against a cassette, which has gone through the writer."""

    def __init__(self, *steps, lines=None, **options):
        scrubbing.study(turns := decoded(by_hand(*lines or conversation(*steps))), scrubber := Scrubber())
        data = b"".join(written(Cassette.of(turns), scrubber))
        self.playback = Playback(
            Matcher(), list(recorded_turns(decoded(data), Matcher(), has_settings=True)), **options
        )
        self.items, self.calls = [Item.message("user", "Go")], []

    async def next(self, *results):
        """Send the results of the last calls, and return the text of what comes back."""
        self.items += map(Item.of, answers_to(self.calls, results))
        request = Request(headers={"thread-id": "live"}, items=tuple(self.items))
        answer = await self.playback.respond(request, Credentials())
        items = AssembledReply.of([event async for batch in answer.batches for event in batch]).items
        self.items += items
        self.calls = [item.json() for item in items if item.is_tool_call]
        return "\n".join(item.text for item in items)

    async def after(self, *turns):
        said = await self.next()
        for results in turns:
            said = await self.next(*results if isinstance(results, tuple) else [results])
        return said


TEST, CHANGED = call(cmd="pytest"), "`pytest` ended with exit code 0 in the recording, and now ended with exit code 1"
LOOP = "for (const cmd of ['a', 'b']) text(await tools.exec_command({cmd}))"
LONG_PATCH = "*** Begin Patch\n*** Add File: a\n" + "+line\n" * 50 + "*** End Patch"
LABELLED = script(js("pytest", "`exit=${r.exit_code}`"))


async def test_an_output_that_only_reads_differently_is_drift_and_counts_once():
    replay = Replay((TEST, exited(0, "2 passed in 0.1s")), (call(cmd="ls"), exited(0, "a")))
    assert await replay.after(exited(0, "3 passed in 9.9s"), exited(0, "a")) == "Done."
    assert [(each.action, each.recorded, each.live) for each in replay.playback.drift] == [
        ("pytest", "2 passed in 0.1s", "3 passed in 9.9s")
    ]


@pytest.mark.parametrize(
    ("steps", "live", "message"),
    [
        ([(TEST, exited(0))], [exited(1, "Process exited with code 0")], CHANGED),
        ([(TEST, exited(1))], [exited(2)], "exit code 1 in the recording, and now ended with exit code 2"),
        ([(TEST, exited(0))], ["exec_command failed: no such folder"], "and now failed"),
        ([(TEST, exited(0))], [running(7), running(7), exited(1)], CHANGED),
        ([(TEST, running(5)), (poll(5), running(5)), (poll(5), exited(0))], [exited(1)], CHANGED),
        ([(TEST, running(5)), (poll(5), exited(0))], [running(7), exited(1)], CHANGED),
        ([(TEST, running(5)), (call(cmd="ls"), exited(0)), (poll(5), exited(0))], [exited(1)], CHANGED),
        ([([call(cmd="ls"), TEST], exited(1), exited(0))], [(exited(1), exited(1))], CHANGED),
        ([(call(cmd="serve"), running(5))], [exited(1)], "`serve` was still running in the recording"),
        ([(call(cmd="serve"), running(5))], [(running(7), listed("exited; poll to collect 7")), exited(1)], "`serve`"),
        (
            [(script(js("ls") + js("pytest")), printed(result(exit_code=1), result(exit_code=0)))],
            [printed(result(exit_code=1), result(exit_code=1))],
            CHANGED,
        ),
        (
            [(script(LOOP), printed(result(exit_code=0), result(exit_code=1)))],
            [printed(result(exit_code=1), result(exit_code=0))],
            f"`{LOOP}` ended with exit code 0 in the recording, and now ended with exit code 1",
        ),
        (
            [(script(f"await tools.apply_patch(`{LONG_PATCH}`); {LOOP}"), printed(result(exit_code=0)))],
            [printed(result(exit_code=1))],
            f"{LOOP}` ended with exit code 0 in the recording",
        ),
        (
            [(script(js("pytest")), printed(result(exit_code=0)))],
            [printed(state="running with cell ID 4"), printed(result(session_id=7)), printed(result(exit_code=1))],
            CHANGED,
        ),
        (
            [(LABELLED, printed("exit=0"))],
            [(printed("exit=undefined"), listed("running 7")), printed(result(exit_code=1))],
            CHANGED,
        ),
        ([(LABELLED, printed("exit=0"))], [printed("exit=undefined")], "and now showed no exit code"),
        (
            [(script("await tools.apply_patch('x')"), printed())],
            [printed("Script error:\napply_patch verification failed", state="failed")],
            "a script that completed in the recording, and now its script failed",
        ),
        (
            [(script(js("serve", "r.output")), printed("Listening"), listed("running 5"))],
            [printed("Traceback (most recent call last):")],
            'now it prints "Traceback',
        ),
        ([(TEST, exited(0))], [running(7), "write_stdin failed: Unknown process id 7"], "and now showed no exit code"),
        (
            [(script("text(await tools.lookup({}))"), printed('{"content":[],"isError":false}'))],
            [printed('{"content":[],"isError":true}')],
            '"isError":true',
        ),
        ([(call("lookup"), "Found it.")], ['[{"type":"text","text":"Error: gone"}]'], "Error: gone"),
        ([(call("lookup"), "Found it.")], ["Error: no such ticket"], 'now it prints "Error: no such ticket"'),
    ],
)
async def test_an_action_that_ends_otherwise_is_a_miss(steps, live, message):
    replay = Replay(*steps)
    await replay.after(*live[:-1])
    with pytest.raises(Failure) as raised:
        await replay.next(*live[-1] if isinstance(live[-1], tuple) else live[-1:])
    assert message in raised.value.message


@pytest.mark.parametrize(
    ("command", "recorded", "live", "passes"),
    [
        ("pytest", "..\n2 passed in 0.1s", ".F\n1 failed, 1 passed in 0.2s", False),
        ("pytest", "1 failed, 1 passed in 0.2s", "2 passed in 0.1s", False),
        ("./check", "all good", "wrong sum", False),
        ("tsc", "", "a.ts(1,1): cannot find x", False),
        ("grep -r add .", "calc.py:def add", "", False),
        ("diff a b", "", "1c1\n< x\n> y", False),
        ("git commit -am Fix", "[main 1a2b3c4] Fix", "On branch main\nnothing to commit, working tree clean", False),
        ("sh build.sh", "building\ndone", "building", False),
        ("./check", "wrong sum", "all good", False),
        ("go test ./...", "ok  \tcalc\t0.1s", "# calc\n./a.go:3:1: undefined: x", False),
        ("./check; ls", "checks passed\na", "a", False),
        ("python name.py", "release name: amber birch", "release name: fjord heath", True),
        ("./report", "", "3 rows, 0 errors, failed=0, see error_log and errors.txt", True),
        ("git status --short", "?? notes", "", True),
        ("git commit -am Fix", "[main 1a2b3c4] Fix\n 1 file changed", "[main 9f8e7d6] Fix\n 1 Datei geändert", True),
        ("git commit -qam Fix && git log --oneline", "1a2b3c4 Fix", "9f8e7d6 Fix\n5e6f7a8 Note a bad error", True),
        ("make", "cc -o a a.c", "make: 'a' is up to date.", True),
        ("make", "make: Nothing to be done for 'all'.", "cc -o a a.c", True),
        ("npm install", "up to date, audited 51 packages in 1s", "added 50 packages in 3s", True),
        ("pip install a", "Preparing metadata ... done\nInstalled a-1", "Requirement already satisfied: a", True),
        ("make", "make: 'a' is up to date.", "make: *** [Makefile:2: a] Error 1", False),
        ("pip install -q x", "[notice] A new release of pip is available", "", True),
        ("pytest", "FAILED a::b\n1 failed in 1s", "E  expected 3\nFAILED a::b\n1 failed in 2s", True),
        ("git log --format=%s", "Start", "Fix 2 errors\nError: handle it\nStart", True),
        ("git diff", "+a", "+FAILED = 1\n+a", True),
        ("git show x", "+a", "fatal: bad object x", False),
        ("rg -n open", "a.py:1:open", "a.py:1:open\nb.md:3: open: not found", True),
        ("tail test.log", "2 passed", "1 failed, 1 passed", False),
        ("cat a", "text", "cat: a: No such file or directory", False),
        ("pytest", "rootdir: /a\n2 passed in 0.1s", "rootdir: /b\nplugins: x\n2 passed, 1 warning in 7.5s", True),
        ("pytest", "at 0x7f01\n1 failed in 0.1s", "at 0x7fee\n1 failed in 0.3s", True),
        ("touch a", "", "bash: warning: setlocale: LC_ALL: cannot change locale", True),
        ("git log --oneline", "1a2b3c4 Start", "9f8e7d6 Fix 2 errors\n5e6f7a8 Start", True),
        ("ls -l | head", "-rw-r--r-- 1 ann ann 5 Jan  1 a", "-rw-rw-r-- 1 ci ci 5  1. Mai a", True),
    ],
)
async def test_a_command_whose_script_prints_no_exit_code_is_judged_by_its_output(command, recorded, live, passes):
    replay = Replay((script(js(command, "r.output")), printed(recorded)))
    if passes:
        assert await replay.after(printed(live)) == "Done."
    else:
        with pytest.raises(Failure, match="showed no exit code in the recording, and now it "):
            await replay.after(printed(live))


async def test_a_wait_is_added_where_the_live_command_is_slower_and_its_pieces_are_no_drift():
    replay = Replay(([TEST, call(cmd="serve")], exited(0, "ab"), running(5)))
    assert json.loads(await replay.after((running(7, "a"), running(8))))["session_id"] == 7
    assert (await replay.next(exited(0, "b")), replay.playback.drift) == ("Done.", [])


async def test_a_script_that_hides_its_slow_command_is_waited_for_and_its_server_is_not():
    slow, server = (script(js(command, "r.output")) for command in ("make", "serve"))
    replay = Replay((server, printed("up"), listed("running 5")), (slow, printed("ab")))
    said = await replay.after((printed("up"), listed("running 9")), (printed("a"), listed("running 7, 9")))
    assert '"session_id": 7' in said
    assert await replay.next(printed(result("b", exit_code=0)), listed("running 9")) == "Done."


async def test_polls_are_played_while_they_are_needed_and_then_passed_over():
    steps = (TEST, running(5)), (poll(5), running(5)), (poll(5), running(5)), (poll(5), exited(0))
    assert json.loads(await (replay := Replay(*steps)).after(running(7))) == {"session_id": 7, "chars": ""}
    assert await replay.next(exited(0)) == "Done."
    assert next(replay.playback.summary([])).endswith("0 unused, 0 missed. 2 only waited, and could be passed over")


async def test_a_recorded_wait_gets_the_live_cell_or_is_passed_over():
    steps = (script(js("make")), printed(state="running with cell ID 1")), (call("wait", cell_id="1"), printed())
    assert json.loads(await Replay(*steps).after(printed(state="running with cell ID 4"))) == {"cell_id": "4"}
    assert await Replay(*steps).after(printed()) == "Done."


async def test_a_needless_poll_beside_other_work_is_taken_out():
    replay = Replay((TEST, running(5)), ([poll(5), call(cmd="ls")], exited(0), exited(0)))
    assert (await replay.after(exited(0)), await replay.next(exited(0))) == ('{"cmd": "ls"}', "Done.")
    both = script("text(await tools.write_stdin({session_id: 5}));" + js("ls"))
    zero = result(exit_code=0)
    replay = Replay((script(js("pytest")), printed(result(session_id=5))), (both, printed(zero, zero)))
    assert "write_stdin" not in await replay.after(printed(zero))
    assert await replay.next(printed(zero, zero)) == "Done."


async def test_a_tool_that_only_speaks_of_errors_has_not_failed():
    assert await Replay((call("lookup"), "Ticket: slow")).after("Ticket: 3 errors on the page") == "Done."


async def test_a_command_that_failed_unseen_may_fail_again_in_other_words():
    replay = Replay((script(js("pytest", "r.output")), printed("seed amber\n1 failed in 0.1s")))
    slow, polled = (printed("seed fjord\n"), listed("running 7")), printed(result("1 failed in 12s", exit_code=1))
    assert await replay.after(slow, polled) == "Done."


ZERO, STEPS = result(exit_code=0), js("make") + js("echo 'tools.exec_command({a: 1})'")


@pytest.mark.parametrize(
    ("steps", "waits"),
    [
        ([(script(STEPS), printed(ZERO, ZERO))], 2),
        ([(script(LOOP), printed(ZERO, ZERO))], 1),
        ([(script(js("make", "r.exit_code === 0 ? 'built' : 'FAILED'")), printed("built"))], 1),
        ([(script(js("make")), printed(ZERO))], 0),
        (
            [
                (script(STEPS), printed(state="running with cell ID 1")),
                (call("wait", cell_id="1"), printed(ZERO, ZERO)),
            ],
            2,
        ),
        ([(script(STEPS), printed(result(session_id=5), ZERO))], 0),
    ],
)
async def test_a_script_waits_for_each_step_that_had_ended_so_that_none_overtakes_a_slow_one(steps, waits):
    said = await (replay := Replay(*steps)).next()
    assert said.count("}).then(async $r => { /* replay */ while ($r.session_id)") == waits
    assert (said == steps[0][0]["input"]) == (not waits)
    assert await replay.next(steps[-1][1]) == "Done."


async def test_a_script_that_stops_its_own_server_does_not_wait_for_its_end():
    source = "const s = await tools.exec_command({cmd: 'serve'});"
    source += "await tools.write_stdin({session_id: s.session_id, chars: 'q'})"
    replay = Replay((script(source), printed("bye")))
    assert await replay.next() == source.replace("'serve'", "'serve', yield_time_ms: 30000 /* replay */")
    assert await replay.next(printed("bye")) == "Done."


async def test_a_wait_ends_at_the_limit_and_the_miss_names_it():
    replay = Replay((TEST, exited(0)), limit=3600)
    assert "session_id" in await replay.after(running(7))
    replay.playback.limit = 1e-9
    with pytest.raises(Failure, match=r"`pytest` had ended .* a wait of 1e-09 s \(codex_replay_timeout\)"):
        await replay.next(running(7))


async def test_a_server_is_waited_for_only_until_it_has_printed_its_port():
    replay = Replay(
        (call(cmd="serve"), running(5, "On http://localhost:43211/\n")), (call(cmd="curl localhost:43211"), "")
    )
    assert json.loads(await replay.after(running(7)))["session_id"] == 7
    assert await replay.next(running(7, "On http://localhost:50999/\n")) == '{"cmd": "curl localhost:50999"}'


async def test_a_server_that_crashes_does_not_pass_for_one_that_was_stopped_later():
    stop = call("write_stdin", session_id=5, chars="\x03")
    steps = (call(cmd="serve"), running(5, "up")), (TEST, exited(0)), (stop, running(5)), (poll(5), exited(1))
    assert await Replay(*steps).after(running(7, "up"), exited(0), exited(1)) == "Done."
    with pytest.raises(Failure, match="`serve` was still running in the recording, and now ended with exit code 1"):
        await Replay(*steps).after(exited(1, "crash"))


async def test_among_equal_candidates_the_ending_and_then_the_nearest_output_wins():
    runs = {"A": exited(0, "red apples here"), "B": exited(0, "green pears there"), "C": exited(1, "green pears")}
    lines = [
        line
        for place, (name, output) in enumerate(runs.items())
        for line in conversation((TEST, output), first=1 + 2 * place, says=name)
    ]
    for live, wanted in (
        (exited(0, "green pears"), "B"),
        (exited(0, "red apples"), "A"),
        (exited(1, "red apples"), "C"),
    ):
        assert await Replay(lines=lines).after(live) == wanted


LOG = "commit {}\nAuthor: Dev\n\n    {}\n\n"


@pytest.mark.parametrize(
    ("recorded", "live", "command", "wanted"),
    [
        ("[main 1a2b3c4] Fix", "[master 9f8e7d6] Fix", "git show 1a2b3c4~1..1a2b3c4", "git show 9f8e7d6~1..9f8e7d6"),
        ("1a2b3c4 Fix\n2b3c4d5 Start", "0000aaa Other\n9f8e7d6 Fix\n8e7d6c5 Start", "show 2b3c4d5", "show 8e7d6c5"),
        (
            LOG.format("1a" * 20, "Fix"),
            LOG.format("3c" * 20, "Other") + LOG.format("2b" * 20, "Fix"),
            "1a1a1a1",
            "2b2b2b2",
        ),
        ("/tmp/tmp.AbCdEfGhIj", "/var/tmp/x/tmp.k3J9", "cat /tmp/tmp.AbCdEfGhIj/a", "cat /var/tmp/x/tmp.k3J9/a"),
        ("See /tmp/pytest-12/t0/a.log.", "See /tmp/pytest-7/t0/a.log.", "ls /tmp/pytest-12", "ls /tmp/pytest-7"),
        ("/tmp/tmpabcdefgh", "/tmp/tmpzyxwvuts", "ls /tmp/tmpabcdefgh", "ls /tmp/tmpzyxwvuts"),
        ("out/2027-01-01-a8f3k2", "out/2028-02-02-b7e2j1", "ls out/2027-01-01-a8f3k2", "ls out/2028-02-02-b7e2j1"),
        ('{"text": "Filed:\\nBUG-4821"}', '{"text": "Filed:\\nBUG-5102"}', "open BUG-4821 4821", "open BUG-5102 4821"),
        ('{"port": 43211}', '{"port": 50999}', "curl :43211; seq 143211", "curl :50999; seq 143211"),
        ("/home/ann/bin/tool", "/home/ci/bin/tool", "/home/ann/bin/tool -v", "/home/ci/bin/tool -v"),
        # Live output never becomes syntax, an option or another kind of word.
        *(
            ("made a8f3k2x", f"made {live}", "rm a8f3k2x", None)
            for live in ("b7e2j1;id", "$(id)b7e2j1", "`b7e2j1`", "b7 e2j1", 'b7e2j1"', "-rfb7e2j1", "*b7e2j1", "reboot")
        ),
        *(
            ("/tmp/tmp.a8f3k2", live, "rm -r /tmp/tmp.a8f3k2", None)
            for live in ("/", "/etc", "/tmp/../etc", "/tmp/a b")
        ),
        ("port 43211", "port process.exit", "curl :43211", None),
        # Nor is a value rewritten that may be there by chance, or has two candidates.
        ("3", "4", "head -n 3 a", None),
        ("size 4096 a", "size 8192 a", "head -c 4096 a", None),
        ("branch main", "branch master", "grep main a", None),
        ("test_v1.py", "test_v2.py", "rm test_v1.py", None),
        ("/tmp/work/old.txt", "/tmp/work/new.txt", "rm /tmp/work/old.txt", None),
        ("1a2b3c4", "9f8e7d6\n8e7d6c5", "git show 1a2b3c4", None),
        ("a 1a2b3c4\nb 1a2b3c4", "a 9f8e7d6\nb 8e7d6c5", "git show 1a2b3c4", None),
        ("head 1a2b3c4\nbase 1a2b3c4", "head 9f8e7d6\nbase 1a2b3c4", "git show 1a2b3c4", None),
        ("asked for 7c7c7c7", "asked for 9f8e7d6", "git show 7c7c7c7", None),
    ],
)
async def test_a_printed_value_becomes_the_live_one_if_it_is_plain_and_no_coincidence(recorded, live, command, wanted):
    steps = (call(cmd="look 7c7c7c7"), exited(0, recorded)), (call(cmd=command), exited(0))
    replay = Replay(lines=conversation(*steps, says=f"I ran {command}"))
    assert json.loads(await replay.after(exited(0, live)))["cmd"] == (wanted or command)
    assert await replay.next(exited(0)) == f"I ran {wanted or command}"


@pytest.mark.parametrize("is_slower", [True, False])
async def test_a_running_command_and_a_value_outlast_a_compaction(is_slower):
    trigger, summary = {"type": "compaction_trigger"}, {"type": "compaction", "encrypted_content": "sealed"}
    use = call(cmd="curl :12345", yield_time_ms=12345)  # a setting is never taken for a value
    before = conversation((TEST, exited(0, "port 12345") if is_slower else running(5, "port 12345"), trigger))
    before[-1]["output"] = [summary]
    after = conversation(*[(poll(5), exited(0))] * (not is_slower), (use, exited(0)), first=3)
    after[0]["adds"] = [summary]
    for code in (0, 1):
        replay = Replay(lines=[line | {"thread": "one"} for line in before + after])

        async def go_on(replay=replay, code=code):
            await replay.after((running(7, "port 50999") if is_slower else exited(code, "port 50999"), trigger))
            replay.items = [Item.of(summary)]
            return await replay.after(*[exited(code)] * is_slower)

        if code:
            with pytest.raises(Failure, match=CHANGED):
                await go_on()
        else:
            assert json.loads(await go_on()) == {"cmd": "curl :50999", "yield_time_ms": 12345}


@pytest.mark.parametrize(("live", "is_carried"), [("n3wPassw0rd", True), ("n3w;reboot#1", False)])
async def test_a_live_secret_takes_its_fakes_place_in_a_command_only_if_it_is_plain(live, is_carried):
    steps = (call(cmd="env"), exited(0, "DB_PASS=0ldPassw0rd")), (call(cmd="login 0ldPassw0rd"), exited(0))
    replay = Replay(lines=conversation(*steps, says="It is 0ldPassw0rd"))
    command = json.loads(await replay.after(exited(0, f"CI=1\nDB_PASS={live}")))["cmd"]
    assert command == f"login {live if is_carried else 'scrubbed-1-secret'}"
    assert await replay.next(exited(0)) == f"It is {live}"


async def test_a_secret_that_a_tool_printed_is_no_syntax_even_if_a_prompt_has_the_same_signs():
    lines = conversation(
        (call(cmd="env"), exited(0, "DB_PASS=0ldPassw0rd")), (call(cmd="login 0ldPassw0rd"), exited(0))
    )
    lines[0]["adds"][0]["content"] = prompt = "Log in, and never run x;reboot"
    (replay := Replay(lines=lines)).items = [Item.message("user", prompt)]
    assert json.loads(await replay.after(exited(0, "DB_PASS=x;reboot")))["cmd"] == "login scrubbed-1-secret"


async def test_a_replayed_response_keeps_the_shape_of_its_usage():
    lines = conversation()
    lines[0]["usage"] = {"input": 2000, "cached": 1024, "output": 30, "reasoning": 20}
    playback = Playback(Matcher(), list(recorded_turns(decoded(by_hand(*lines)), Matcher())))
    answer = await playback.respond(Request(items=(Item.message("user", "Go"),)), Credentials())
    assert AssembledReply.of([event async for batch in answer.batches for event in batch]).response["usage"] == {
        "input_tokens": 0,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 2030,
    }
