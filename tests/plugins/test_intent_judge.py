import json

import pytest

from tests.plugins.support import assistant, call, configured, judge_at, run, stream_of, user

ALLOW = '{"verdict": "allow"}'


@pytest.fixture
def judged(backend, tmp_path):
    async def run_with(answer, history, command="ls", settings=""):
        chain = configured(tmp_path, judge_at(backend, lambda question: answer) + settings)
        try:
            return await run(chain, history, stream_of(call(1, command)))
        finally:
            await chain.aclose()

    return run_with


@pytest.mark.parametrize(
    ("answer", "action"),
    [
        (ALLOW, "allow"),
        ('```json\n{"verdict": "Allow"}\n```', "allow"),
        (f'<think>{ALLOW}?</think>{{"verdict": "deny", "reason": "off task"}}', "deny"),
        ("I would allow it.", "error"),
        ('{"verdict": "maybe"}', "error"),
        (None, "error"),
    ],
)
async def test_only_a_clear_allow_lets_a_call_through(judged, answer, action):
    result = await judged(answer, [user("List the files.")])
    assert result.verdicts[0][0] == action
    assert ("fc_1" in json.dumps(result.delivered)) == (action == "allow")


async def test_the_judge_gets_what_the_user_typed_on_every_turn(judged, backend, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "judge-key")
    history = [user("<environment_context>"), user("Delete nothing."), assistant("OK."), user("x" * 999 + " Tidy up.")]
    await judged(ALLOW, history, settings="api_key_env = 'JUDGE_KEY'\nmax_chars = 200")
    (request,) = backend.requests
    _, intent, _, _, action = request.body["messages"][1]["content"].split("\n")
    first, second = json.loads(intent)
    assert first == "Delete nothing." and second.endswith("Tidy up.") and len(second) < 200
    assert json.loads(action) == {"tool": "exec_command", "arguments": '{"cmd": "ls"}'}
    assert request.headers["authorization"] == "Bearer judge-key"


async def test_what_cannot_be_judged_is_denied(judged, backend):
    assert "too long to judge" in (await judged(ALLOW, [user("hi")], "x" * 40_000)).denial
    assert "nothing to judge it against" in (await judged(ALLOW, [])).denial
    assert (await judged(ALLOW, [], settings="no_intent = 'allow'")).verdicts[0][0] == "skip"
    assert backend.requests == []
