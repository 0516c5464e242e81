"""Everyone who asks what an item is gets the same answer."""

import pytest

from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.display.rendering import item_blocks
from mitmcodex.lint.faults import IdIndex
from mitmcodex.playback.matching import Matcher
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol.items import PASSTHROUGH, Item, Source, parts_of
from mitmcodex.protocol.request import Request

SHELL_CALL = Item.of({"type": "shell_call", "call_id": "c", "action": {"commands": ["ls", "pwd"]}})
PRINTED = [{"stdout": "a.py"}, {"stderr": "oh", "outcome": {"type": "exit", "exit_code": 2}}]
SHELL_OUTPUT = Item.of({"type": "shell_call_output", "call_id": "c", "output": PRINTED})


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
        ("2. output of shell (c), $ pwd (exit 2), $ ls (unknown)", "a.py\noh"),
    ]
    assert TurnView(Request(items=items), 0, False, True).tool_calls[0].arguments == SHELL_CALL.text
    assert IdIndex().replace(items) == []
    assert [fault.kind for fault in IdIndex().replace(items[1:])] == ["orphan-output"]


def test_the_backends_own_calls_are_not_the_clients_to_run():
    assert not Item.of({"type": "web_search_call", "id": "ws_1", "action": {"query": "q"}}).is_tool_call
