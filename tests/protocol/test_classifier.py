"""Everyone who asks what an item is gets the same answer."""

import json

import pytest

from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.display.rendering import item_blocks
from mitmcodex.lint.faults import IdIndex
from mitmcodex.playback.matching import Matcher
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol.items import PASSTHROUGH, Item, Source, action_of, commands_of, parts_of, result_of
from mitmcodex.protocol.request import Request

SHELL_CALL = Item.of({"type": "shell_call", "call_id": "c", "action": {"commands": ["ls", "pwd"]}})
SHELL_OUTPUT = Item.of({"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a.py", "stderr": "oh"}]})


def said(text, label=None):
    labelled = {PASSTHROUGH: {"content_item_kinds": [label]}} if label else {}
    return Item.of({**Item.message("user", text).json(), **labelled})


@pytest.mark.parametrize(
    ("item", "source"),
    [
        (said("Fix it"), Source.TYPED),
        (said("<div> is wrong"), Source.TYPED),
        (said("Fix it", "unknown"), Source.TYPED),
        (said("<environment_context> is what?", "user.text"), Source.TYPED),
        (said("<user_instructions>Be brief"), Source.CONFIGURED),
        (said("# AGENTS.md instructions for /app"), Source.CONFIGURED),
        (said("Be brief", "goals.context"), Source.CONFIGURED),
        (said("<recommended_plugins>"), Source.BUILT_IN),
        (said("\n<environment_context>", "unknown"), Source.BUILT_IN),
        (said("<subagent_notification>"), Source.NOTICE),
        (said("<turn_aborted>"), Source.NOTICE),
    ],
)
def test_plugins_context_and_playback_agree_on_what_the_user_typed(item, source):
    request, is_typed = Request(items=(item,)), source is Source.TYPED
    assert [found for found, _ in parts_of(item)] == [source]
    assert TurnView(request, 0, False, True).messages[0].is_typed is is_typed
    assert list(TokenEstimator().shares(request)) == ["user" if is_typed else "instructions"]
    assert bool(Matcher().key(request).entries) is (source is not Source.BUILT_IN)


def test_a_shell_call_is_a_call_with_text_everywhere():
    items = (SHELL_CALL, SHELL_OUTPUT)
    assert [(block.title, block.body) for block in item_blocks(items)] == [
        ("1. call shell (c)", "$ ls\n$ pwd"),
        ("2. output of shell (c), $ ls; pwd", "a.py\noh"),
    ]
    assert TurnView(Request(items=items), 0, False, True).tool_calls[0].arguments == SHELL_CALL.text
    assert IdIndex().replace(items) == []
    assert [fault.kind for fault in IdIndex().replace(items[1:])] == ["orphan-output"]


def test_the_backends_own_calls_are_not_the_clients_to_run():
    assert not Item.of({"type": "web_search_call", "id": "ws_1", "action": {"query": "q"}}).is_tool_call


@pytest.mark.parametrize(
    ("fields", "commands"),
    [
        ({"type": "function_call", "arguments": json.dumps({"cmd": 'echo "é"\nls'})}, ['echo "é"\nls']),
        ({"type": "function_call", "arguments": '{"command": ["bash", "-lc", "ls -a"]}'}, ["bash -lc 'ls -a'"]),
        ({"type": "local_shell_call", "action": {"command": ["ls", "-a"]}}, ["ls -a"]),
        ({"type": "custom_tool_call", "input": r"""run({cmd: "a \"\u00e9\""}); run({cmd: 'b'})"""}, ['a "é"', "b"]),
        ({"type": "custom_tool_call", "input": "run({cmd: computed})"}, []),
        ({"type": "function_call", "arguments": '{"path": "a.py"}'}, []),
        ({"type": "message", "content": '{"cmd": "ls"}'}, []),
        (SHELL_CALL.json(), ["ls", "pwd"]),
    ],
)
def test_the_commands_that_a_call_runs(fields, commands):
    assert commands_of(Item.of(fields)) == commands


@pytest.mark.parametrize(
    ("script", "action"),
    [
        ("await tools.exec_command({cmd: `ls`, tty: true}); await tools.exec_command({'cmd': 'pwd' })", "ls; pwd"),
        ('await tools.exec_command({cmd: "rm " + path})', "exec"),
        ("await tools.exec_command({cmd: `rm ${path}`})", "exec"),
        (r'await tools.apply_patch("*** Begin Patch\n*** Update File: a.py\n@@\n")', "apply_patch a.py"),
    ],
)
def test_only_a_plain_literal_labels_a_script(script, action):
    assert action_of(Item.of({"type": "custom_tool_call", "name": "exec", "input": script})) == action


def printed(code, text):
    return json.dumps({"chunk_id": "4a57a3", "wall_time_seconds": 0.1, "exit_code": code, "output": text})


@pytest.mark.parametrize(
    ("parts", "status", "body"),
    [
        (
            ["Chunk ID: 6\nWall time: 0.0 seconds\nProcess exited with code 2\nOutput:\nOutput:\nhi\n"],
            "exit 2",
            "Output:\nhi",
        ),
        (["Chunk ID: 6\nWall time: 9 seconds\nProcess running with session ID 4\nOutput:\n"], "running", ""),
        (["Exit code: 0\nWall time: 0 seconds\nOutput:\nExit code: 1"], "exit 0", "Exit code: 1"),
        (["Script completed\nWall time 0.2 seconds\nOutput:\n", "hello\n"], "", "hello"),
        (["Script failed\nWall time 0.0 seconds\nOutput:\n", "Script error:"], "failed", "Script error:"),
        (["Script completed\nWall time 0 seconds\nOutput:\n", printed(0, "a\n"), printed(3, "b")], "exit 3", "a\nb"),
        (['{"output":"ok","metadata":{"exit_code":1,"duration_seconds":0.1}}'], "exit 1", "ok"),
        (['{"output":"of my own tool","exit_code":1}'], "", '{"output":"of my own tool","exit_code":1}'),
    ],
)
def test_an_output_without_codexs_wrapping(parts, status, body):
    output = [{"type": "input_text", "text": part} for part in parts] if parts[1:] else parts[0]
    result = result_of(Item.of({"type": "function_call_output", "output": output}))
    assert (result.status, result.body) == (status, body)
