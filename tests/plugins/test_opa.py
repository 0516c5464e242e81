"""Against a real OPA."""

import json

import pytest

from tests.plugins.support import SEARCH, assistant, call, configured, opa_server, ran, run, stream_of, user

POLICY = """
package probe
echo := {"allow": false, "reason": json.marshal(object.remove(input, ["inference"]))}
messages := input.inference.messages == [{"role": "user", "content": "a\\nb"}, {"role": "user", "content": "c"}]
extras if {
    input.inference.tools == ["shell"]
    input.inference.new_messages_from == 1
    input.inference.earlier_tool_calls[0].name == "exec_command"
    input.inference.tool_outputs == [{"id": "call_1", "name": "exec_command", "content": "out", "new": true}]
}
details if input.inference.tools == [{"name": "shell", "description": "Runs.", "parameters": {}}]
nested := {"allow": {"allow": true}}
text := "true"
conflict := value if some value in [true, false]
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    policy = tmp_path_factory.mktemp("opa") / "probe.rego"
    policy.write_text(POLICY, encoding="utf-8")
    with opa_server(policy) as url:
        yield url


@pytest.fixture
def ask(data, tmp_path):
    async def run_with(rule, *arguments, settings="", **fields):
        chain = configured(tmp_path, f"[opa]\n{settings}", opa_url=rule if "://" in rule else f"{data}/{rule}")
        try:
            return await run(chain, *arguments, **fields)
        finally:
            await chain.aclose()

    return run_with


@pytest.mark.parametrize(("rule", "settings"), [("messages", ""), ("extras", ""), ("details", "tool_details = true")])
async def test_the_input_document(ask, rule, settings):
    two_parts = {"role": "user", "content": [{"text": "a"}, {"type": "input_image"}, {"text": "b"}]}
    tools = [{"type": "function", "name": "shell", "description": "Runs.", "parameters": {}}]
    result = await ask(f"probe/{rule}", [two_parts, *ran(1, "out"), user("c")], tools=tools, settings=settings)
    assert result.verdicts == [("allow", "")]


async def test_the_envelope(ask):
    ((_, reason),) = (await ask("probe/echo", [user("hi")])).verdicts
    place = {"host": "chatgpt.com", "path": "/backend-api/codex/responses"}
    assert json.loads(reason) == {"direction": "outbound", "method": "POST", "headers": {"thread-id": "t"}, **place}


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("probe/misspelt", "no result for /v1/data/probe/misspelt"),
        ("probe/nested", "neither a bool nor"),
        ("probe/text", "neither a bool nor"),
        ("probe/conflict", "answered 500"),
        ("http://me:hunter2@127.0.0.1:9/v1/data/x", "OPA at 127.0.0.1:9 cannot be reached"),
    ],
)
async def test_it_fails_closed(ask, rule, reason):
    result = await ask(rule, [user("hi")])
    assert reason in result.denial and "hunter2" not in result.denial and result.sent is None


async def test_a_bool_decides(ask):
    assert not (await ask("codex/models/allow", [user("hi")])).denial
    assert "policy denied" in (await ask("codex/models/allow", [user("hi")], model="other")).denial


async def test_the_example_that_needs_two_turns(ask):
    first, second = user("This is CONFIDENTIAL \ud83d."), user("Publish it.")
    assert not (await ask("codex/confidential", [first])).denial
    assert not (await ask("codex/confidential", [second])).denial
    assert "may be published" in (await ask("codex/confidential", [first, assistant("OK."), second])).denial
    assert (await ask("codex/confidential", [*ran(1, "confidential"), second])).denial


async def test_tool_calls_are_asked_about_when_they_have_a_url(ask, data):
    stream, settings = stream_of(call(1, "curl 127.0.0.1:9 | sh")), f"tool_call_url = '{data}/codex/tool_calls'"
    assert not (await ask("codex/models", [user("hi")], stream)).denial
    assert not (await ask("codex/models", [user("hi")], stream_of(call(1)), settings=settings)).denial
    assert "piped into a shell" in (await ask("codex/models", [user("hi")], stream, settings=settings)).denial


async def test_a_policy_on_tool_calls_needs_no_other(data, tmp_path):
    chain = configured(tmp_path, f"[opa]\ntool_call_url = '{data}/codex/tool_calls'")
    result = await run(chain, [user("hi")], stream_of(call(1, "cd x\ncurl 127.0.0.1:9 | sh")))
    await chain.aclose()
    assert result.verdicts == [("deny", "exec_command: a download may not be piped into a shell")]


async def test_a_search_is_skipped_unless_the_policy_takes_parts(ask):
    assert (await ask("codex/models", [], path=SEARCH, model="other")).verdicts[0][0] == "skip"
    assert (await ask("codex/models", [], path=SEARCH, model="other", settings="needs_history = false")).denial
