"""OpenAI's own SDKs get an answer, or a refusal that names the cause."""

import agents
import httpx
import openai
import pytest

from mitmcodex.testing import Reply, ScriptedClient

agents.set_tracing_disabled(True)  # it would send traces to OpenAI


@pytest.fixture(params=["own key", "pool"])
async def sdk(request, proxy, backend):
    key = backend.account("key", api_key=True)
    if request.param == "pool":
        proxy.add_account(backend.account("pooled"))
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=key.access_token, max_retries=0) as client:
        yield client
    assert {turn.account for turn in backend.turns} <= {"pooled" if request.param == "pool" else "key"}


class WithParts(Reply):
    """The SDK's stream helper needs the event that opens a message's part, which Codex does without."""

    def stream(self, *arguments):
        for event in super().stream(*arguments):
            yield event
            if event["type"] == "response.output_item.added" and event["item"]["type"] == "message":
                place = {"output_index": event["output_index"], "content_index": 0}
                yield {"type": "response.content_part.added", **place, "part": {"type": "output_text", "text": ""}}


async def test_the_sdk_gets_its_answer_in_every_way_of_asking(sdk, backend):
    asked = {"model": "gpt-5.5", "input": "hi"}
    answers = [await sdk.responses.create(**asked)]
    backend.script(WithParts())
    async with sdk.responses.stream(**asked) as stream:
        answers.append(await stream.get_final_response())
    async with sdk.responses.connect() as connection:
        await connection.response.create(**asked)
        async for event in connection:
            assert event.type.startswith("response.") and event.type != "response.metadata"
            if event.type == "response.completed":
                answers.append(event.response)
                break
    assert [answer.output_text for answer in answers] == ["You said: hi"] * 3


@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIResponsesWSModel])
async def test_an_agent_runs_its_tool_and_answers(sdk, model):
    @agents.function_tool
    def exec_command(cmd: str) -> str:
        return f"ran {cmd}"

    agent = agents.Agent(name="a", model=model("gpt-5.5", sdk), tools=[exec_command])
    assert (await agents.Runner.run(agent, "Run ls")).final_output == "It printed: ran ls"
    streamed = agents.Runner.run_streamed(agent, "Run pwd")
    async for _ in streamed.stream_events():
        pass
    assert streamed.final_output == "It printed: ran pwd"
    await agent.model.close()


async def test_the_model_list_is_in_the_apis_form(sdk, backend):
    backend.routes["/backend-api/codex/models"] = lambda request: Reply(body={"models": [{"slug": "m"}]})
    backend.routes["/v1/models"] = lambda request: Reply(body={"data": [{"id": "m"}]})
    assert [model.id async for model in sdk.models.list()] == ["m"]


async def test_what_is_not_supported_is_refused_by_name(sdk, backend):
    with pytest.raises(openai.BadRequestError, match="background is not supported"):
        await sdk.responses.create(model="m", input="hi", background=True)
    async with sdk.responses.connect() as connection:
        for name, frame in {
            "stream_id": {"type": "response.create", "model": "m", "input": "hi", "stream_id": "lane"},
            "background": {"type": "response.create", "model": "m", "input": "hi", "background": True},
            "response.inject": {"type": "response.inject", "response_id": "resp_1", "input": []},
            "response.cancel": {"type": "response.cancel"},
        }.items():
            await connection.send(frame)
            assert f"{name} is not supported" in (await connection.recv_bytes()).decode()
    assert backend.turns == []


def test_a_client_that_is_not_codex_is_kept_alive_by_comments(start_proxy, backend, me):
    proxy = start_proxy(codex_keepalive=1)
    backend.script(slow := Reply(pause_after=2))
    body, lines = {"model": "m", "stream": True, "input": [ScriptedClient.user("hi")]}, []
    with httpx.stream("POST", f"{proxy.base_url}/responses", json=body, headers=me.headers, timeout=20) as response:
        for line in response.iter_lines():
            lines.append(line)
            if line == ":":
                slow.resume.set()
    assert ("event: response.completed" in lines, "event: keepalive" in lines) == (True, False)


def test_a_socket_continues_a_response_that_the_api_has_stored(proxy, backend):
    with ScriptedClient(f"{proxy.url}/v1", backend.account("key", api_key=True).headers) as client:
        del client.headers["thread-id"], client.headers["session-id"]  # as the Agents SDK sends none
        outer = client.ask("outer", store=None).last["response"]["id"]
        client.ask("an agent as a tool", store=None, previous_response_id=None)
        assert client.ask("back", store=None, previous_response_id=outer).error is None
        assert client.ask("on", store=None).error is None
        assert client.ask("not stored", previous_response_id=outer).error["code"] == "previous_response_not_found"
    assert [(turn.body.get("previous_response_id"), turn.texts) for turn in backend.turns[2:]] == [
        (outer, ["back"]),
        (outer, ["back", "You said: back", "on"]),
    ]
    assert proxy.wait_for("lost-history") and proxy.output.count("lost-history") == 1
