import itertools

import attrs
import pytest

from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.turn import Turn
from mitmcodex.lint import checker as checks
from mitmcodex.lint.checker import Checker
from mitmcodex.protocol import errors
from mitmcodex.protocol.items import PASSTHROUGH, Item
from mitmcodex.protocol.request import Request


def message(role, text, **fields):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}], **fields}


def output(call_id, **fields):
    return {"type": "function_call_output", "call_id": call_id, "output": "done", **fields}


RULES = message("developer", "Be brief.")
Q1, Q2, Q3 = (message("user", text) for text in ("one", "two", "three"))
A1, A2 = message("assistant", "first", id="msg_1"), message("assistant", "second", id="msg_2")
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": []}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "shell", "arguments": "{}"}
SCRIPT = {"type": "custom_tool_call", "call_id": "call_2", "name": "exec", "input": ""}
RESULT = {"type": "custom_tool_call_output", "call_id": "call_2", "output": "done"}
NAMELESS = message("assistant", "first")
_clock = itertools.count()


def step(items, answer=(), *, headers=None, fields=None, rewritten=None, error_code=None, **changes):
    request = Request(headers={"thread-id": "t"} if headers is None else headers, items=tuple(map(Item.of, items)))
    request = request.with_fields(**fields or {})
    return Turn(
        request,
        new_from=0,
        sent=attrs.evolve(request, items=rewritten or request.items),
        failure=error_code and errors.failure(400, error_code, "No."),
        reply=AssembledReply(items=list(map(Item.of, answer))),
        **{"outcome": "completed", "started_at": next(_clock), **changes},
    )


def delta(items, answer=(), **changes):
    return step(items, answer, socket="s", incremental=True, **changes)


def kinds(*steps):
    checker = Checker()
    return [fault.kind for each in steps for fault in checker.check(each)]


IN_TURN = {"client_metadata": {"turn_id": "turn-1"}}
HEALTHY = {
    "a tool call": [step([Q1], [THOUGHT, CALL]), step([Q1, THOUGHT, CALL, output("call_1")], [A1])],
    "reasoning left out": [step([Q1], [THOUGHT, A1]), step([Q1, A1, Q2])],
    "an answer sent back without its id": [step([Q1], [A1]), step([Q1, NAMELESS, Q2])],
    "an answer sent back with a new id": [step([Q1], [A1]), step([Q1, {**A1, "id": "msg_new"}, Q2])],
    "the same words twice": [step([Q1], [NAMELESS]), step([Q1, NAMELESS, Q1], [NAMELESS])],
    "typed again after a failure": [step([Q1], outcome="failed"), step([Q1, Q1])],
    "asked again": [step([Q1], [A1]), step([Q1], [A2])],
    "a failed turn's half answer": [step([Q1], [A1], outcome="failed"), step([Q1, Q2])],
    "the last message edited": [step([Q1, A1, Q2], [A2]), step([Q1, A1, Q3])],
    "the first message edited": [step([RULES, Q1], [A1]), step([RULES, Q2])],
    "compaction": [step([Q1], [A1]), step([Q1, {"type": "compaction"}, Q2]), step([{"type": "compaction"}, Q3])],
    "a summary in a new window": [step([Q1], [A1]), step([Q2], headers={"thread-id": "t", "x-codex-window-id": "t:1"})],
    "a refusal, which Codex drops": [
        step([Q1], [{**A1, "content": [{"type": "refusal"}, *A1["content"]]}]),
        step([Q1, Q2]),
    ],
    "Esc across the answer": [step([Q1], [A1]), step([Q1, message("user", "<turn_aborted>"), Q2])],
    "mail across the answer": [step([Q1], [CALL]), step([Q1, {"type": "agent_message"}])],
    "steering across the answer": [
        step([Q1], [A1], fields=IN_TURN),
        step([Q1, {**Q2, PASSTHROUGH: {"turn_id": "turn-1"}}], fields=IN_TURN),
    ],
    "a script's reports": [step([SCRIPT, RESULT, {**RESULT, "name": "exec"}, {**RESULT, "name": "exec"}])],
    "a search that the server ran": [step([{"type": "tool_search_call"}, {"type": "tool_search_output"}])],
    "a prewarm that ends in a call": [step([Q1, CALL], prewarm=True, socket="s"), delta([Q1, CALL, output("call_1")])],
    "two threads": [step([Q1], [A1]), step([Q2], headers={"thread-id": "u"}), step([Q1, A1, Q3])],
    "a shared cache key": [step([q], [A1], headers={}, fields={"prompt_cache_key": "k"}) for q in (Q1, Q2)],
    "stored history": [
        step([output("call_1")], complete=False, incremental=True, fields={"previous_response_id": "r"})
    ],
    "a capture out of order": [step([Q1], [A1], started_at=9), step([Q2], started_at=1)],
    "a rewrite that drops a pair": [step([Q1, CALL, output("call_1")], rewritten=(Item.of(Q1),))],
}
FAULTY = {
    "an output alone": ("orphan-output", [step([Q1, output("call_9")])]),
    "an output alone, in a delta": (
        "orphan-output",
        [step([Q1], [CALL], socket="s"), delta([Q1, CALL, output("call_1"), RESULT])],
    ),
    "a call lost from the middle": (
        "orphan-output",
        [step([Q1, CALL, output("call_1")]), step([Q1, output("call_1"), A1, Q2])],
    ),
    "a call alone": ("missing-output", [step([Q1, CALL, Q2]), step([Q1, CALL, Q2, A1, Q3]), step([Q1, CALL, Q3])]),
    "a call that a delta ignores": ("missing-output", [step([Q1], [CALL], socket="s"), delta([Q1, CALL, Q2])]),
    "a rewrite that splits a pair": ("missing-output", [step([CALL, output("call_1")], rewritten=(Item.of(CALL),))]),
    "a lost answer": ("lost-answer", [step([Q1], [A1]), step([Q1, Q2])]),
    "a lost answer that was given before": (
        "lost-answer",
        [step([Q1, NAMELESS, Q2], [A1]), step([Q1, NAMELESS, Q2, Q3])],
    ),
    "a lost answer, with no headers": (
        "lost-answer",
        [step(items, [A1], headers={}, fields={"prompt_cache_key": "k"}) for items in ([Q1], [Q1, Q2])],
    ),
    "a lost answer, after an empty prewarm": (
        "lost-answer",
        [step([], prewarm=True, socket="s"), delta([Q1], [A1]), step([Q1, Q2], socket="s")],
    ),
    "an id twice": ("doubled-item", [step([Q1, A1, Q2, A1])]),
    "an answer twice": ("doubled-item", [step([Q1, NAMELESS, NAMELESS, Q2])]),
    "a question twice": ("doubled-item", [step([Q1], [A1]), step([Q1, A1, Q2, Q2])]),
    "an output twice": ("doubled-item", [step([CALL, output("call_1"), output("call_1")])]),
    "a call twice": ("doubled-item", [step([SCRIPT, SCRIPT, RESULT])]),
    "a delta that repeats the answer": ("doubled-item", [step([Q1], [A1], socket="s"), delta([Q1, A1, A1, Q2])]),
    "a delta as the whole input": ("lost-history", [step([RULES, Q1], [A1]), step([Q2])]),
    "a parent on another socket": (
        "lost-history",
        [delta([Q2], complete=False, outcome="failed", error_code="previous_response_not_found")],
    ),
    "a delta that is POSTed": (
        "lost-history",
        [step([Q2], complete=False, incremental=True, fields={"previous_response_id": "r", "store": False})],
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy(case):
    assert kinds(*HEALTHY[case]) == []


@pytest.mark.parametrize("case", FAULTY)
def test_a_fault_is_found_once(case):
    kind, steps = FAULTY[case]
    assert kinds(*steps) == [kind]


def test_a_call_id_is_named_and_stays_text():
    [fault] = Checker().check(step([output("call_\x1b[2J\n9")]))
    assert fault.message == r"The function_call_output call_\x1b[2J 9 has no call before it."


def on_new_sockets(count, before=lambda items, socket: (), gap=1):
    steps, items = [], []
    for number in range(count):
        items = [*items, message("user", f"message {number}")]
        steps += [*before(items, number), step(items, socket=f"s{number}", started_at=number * gap)]
    return steps


def test_reconnects_count_only_when_they_are_many_and_have_no_good_reason():
    assert kinds(*on_new_sockets(20)) == ["reconnects"]
    assert kinds(*on_new_sockets(3)) == []
    assert kinds(*on_new_sockets(20, gap=3600)) == []
    assert kinds(*on_new_sockets(20, lambda items, n: [step([], socket=f"s{n}", prewarm=True, started_at=n)])) == []
    for outcome, expected in ("cancelled", []), ("denied", []), ("failed", ["reconnects"]):

        def ended_so(items, number, outcome=outcome):
            return [step(items, socket=f"s{number - 1}", outcome=outcome, started_at=number)]

        assert kinds(*on_new_sockets(20, ended_so)) == expected


def test_old_items_are_not_decoded_again():
    history = [message("user", str(number)) for number in range(50)]
    checker, later = Checker(), delta([*history, A1, Q2])
    checker.check(step(history, [A1], socket="s"))
    assert checker.check(later) == []
    assert sum(item._head is not None for item in later.request.items) <= 3


def test_memory_is_bounded_and_a_forgotten_thread_is_not_blamed(monkeypatch):
    monkeypatch.setattr(checks, "MAX_IDS", 100)
    monkeypatch.setattr(checks, "MAX_THREADS", 20)
    checker = Checker()
    checker.check(step([Q1], [CALL], socket="s"))
    for size, most in (0, 20), (50, 2):
        for number in range(40):
            items = [message("user", "hi", id=f"msg_{index}") for index in range(size)]
            checker.check(step(items, headers={"thread-id": f"{size}-{number}"}))
        assert len(checker._threads) == most
    assert checker.check(delta([Q1, CALL, output("call_1")])) == []
