"""Run plugins in the real pipeline, between a client and an upstream that only take notes."""

import contextlib
import json
import socket
import subprocess

import attrs
import httpx

from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.plugins.loading import load_chain
from mitmcodex.plugins.slot import Slot
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.routes import Route
from mitmcodex.testing import Reply, ScriptedClient
from tests.support import EXAMPLES, eventually, program

SEARCH = "/backend-api/codex/alpha/search"
KEY = "sk-proj-" + "aB3dE6" * 8
user = ScriptedClient.user


def assistant(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def call(number, command="ls"):
    ids = {"id": f"fc_{number}", "call_id": f"call_{number}"}
    return {"type": "function_call", **ids, "name": "exec_command", "arguments": json.dumps({"cmd": command})}


def ran(number, output):
    return [call(number), ScriptedClient.tool_output(call(number), output)]


def stream_of(*items, **reply):
    usage = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 400}, "output_tokens": 50}
    return list(Reply(**reply).stream("resp_1", list(items), usage))


def chain_of(*plugins, mode="enforce", timeout=20):
    return Chain(tuple(Slot(plugin, plugin.name, mode, timeout, plugin.needs_history) for plugin in plugins))


def configured(folder, toml, names=(), **options):
    (folder / "plugins.toml").write_text(toml, encoding="utf-8")
    return load_chain(names, folder / "plugins.toml", **options)


@attrs.define
class Run:
    turn: Turn
    stream: list
    sent: dict | None = None
    """The body that reached the upstream."""
    delivered: list = attrs.field(factory=list)

    @property
    def verdicts(self):
        return [(verdict.action, verdict.reason) for verdict in self.turn.verdicts]

    @property
    def denial(self):
        return self.turn.failure.message if self.turn.outcome == "denied" else None

    async def respond(self, request, credentials):
        async def one_by_one():
            for event in self.stream:
                yield [Event.parse(json.dumps(event).encode())]

        self.sent = json.loads(request.body)
        return Answer({}, one_by_one())

    async def fetch(self, request, credentials):
        self.sent = json.loads(request.body) if request.opaque is None else {}
        return Download.of(200, {}, b"{}")

    async def begin(self, turn):
        pass

    async def send(self, batch):
        self.delivered += [event.json() for event in batch]
        return batch

    async def end(self, turn, ending):
        pass


async def run(chain, items, stream=None, path="/backend-api/codex/responses", **fields):
    body = json.dumps({"model": "gpt-5.5", "stream": True, "input": items, **fields}).encode()
    return await run_turn(chain, Turn.posted(Route("POST", path), {"thread-id": "t"}, body), stream)


async def run_turn(chain, turn, stream=None, scope=None):
    result = Run(turn, stream or stream_of(assistant("Done.")))
    pipeline = Pipeline(result, chain)
    if turn.request.route.is_turn:
        await pipeline.run(turn, Credentials(), scope or CancelScope(), result, None)
    else:
        await pipeline.fetch(turn, Credentials(), CancelScope(), None)
    return result


@contextlib.contextmanager
def opa_server(*policies):
    """A real OPA with the example policies and these. Gives the URL of its data."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [program("opa"), "run", "--server", "--skip-version-check", "--addr", address, "policies", *policies]
    with subprocess.Popen(command, cwd=EXAMPLES, stderr=subprocess.DEVNULL) as process:

        def is_up():
            assert process.poll() is None, "OPA exited"
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://{address}/health", trust_env=False).is_success

        try:
            eventually(is_up)
            yield f"http://{address}/v1/data"
        finally:
            process.terminate()


def judge_at(backend, decide):
    """Let the fake backend also be a chat model. `decide` gets the question and gives the answer's text."""

    def answer(request):
        return Reply(body={"choices": [{"message": {"content": decide(request.body["messages"][-1]["content"])}}]})

    backend.routes["/v1/chat/completions"] = answer
    return f'[intent-judge]\nendpoint = "{backend.url}"\nmodel = "judge"\n'
