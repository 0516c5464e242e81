"""Threads as Codex and other clients send them, for plugins that follow a prompt over many turns."""

import itertools
import json

import attrs

from mitmcodex.conversation.turn import Turn
from mitmcodex.protocol.routes import Route
from mitmcodex.testing import Reply, ScriptedClient
from tests.plugins.support import assistant, call, run_turn, user

_numbers = itertools.count(1)


def printed(text, code=0):
    """A command's output in Codex's wrapping, whose chunk id and wall time are never the same twice."""
    number = next(_numbers)
    ending = "running with session ID 7" if code is None else f"exited with code {code}"
    return f"Chunk ID: {number:06x}\nWall time: 0.{number} seconds\nProcess {ending}\nOutput:\n{text}"


def tool(name, namespace="", **arguments):
    return call(next(_numbers)) | {"name": name, "namespace": namespace, "arguments": json.dumps(arguments)}


def command(text):
    return call(next(_numbers), text)


@attrs.define
class Thread:
    """With no `id`, a client that names neither threads nor turns. Each turn uses `tokens`, and 100 of output."""

    chain: object
    id: str = "main"
    parent: "Thread | None" = None
    model: str = "gpt-5.5"
    tokens: int = 10_000
    facts: dict = attrs.field(factory=dict)
    items: list = attrs.field(factory=list)

    def begin(self, *items):
        """Start one of Codex's turns."""
        turn_id = f"turn-{next(_numbers)}"
        self.facts |= {
            "turn_id": turn_id,
            "root_turn_id": self.parent.facts["root_turn_id"] if self.parent else turn_id,
        }
        self.items += items
        return self

    def type(self, text="Go"):
        return self.begin(user(text))

    def spawn(self, name):
        child = Thread(self.chain, name, self, tokens=self.tokens, facts={"parent_thread_id": self.id})
        return child.begin({"type": "agent_message", "content": [{"type": "input_text", "text": "A task."}]})

    def request(self, **facts):
        body, headers = {"model": self.model, "stream": True, "input": self.items}, {}
        if self.id:
            body["client_metadata"] = {"turn_id": self.facts["turn_id"]}
            headers = {"thread-id": self.id, "session-id": "main"}
            headers["x-codex-turn-metadata"] = json.dumps(self.facts | facts)
        return Turn.posted(Route(), headers, json.dumps(body).encode())

    async def ask(self, *answer, stream=None, **facts):
        answer = list(answer or [assistant("Done.")])
        usage = {"input_tokens": self.tokens, "output_tokens": 100}
        stream = stream or list(Reply().stream(f"resp_{next(_numbers)}", answer, usage))
        result = await run_turn(self.chain, self.request(**facts), stream)
        self.items += answer if result.turn.outcome == "completed" else []
        return result

    async def does(self, asked=None, output=None):
        """Take a turn in which the model makes one call, and answer that. Returns the denial, if any."""
        asked = command(asked or f"echo {next(_numbers)}") if not isinstance(asked, dict) else asked
        result = await self.ask(asked)
        if result.denial is None:
            self.items.append(ScriptedClient.tool_output(asked, printed("same") if output is None else output))
        return result.denial

    async def runs_until_stopped(self, text=None):
        """Return how many turns were sent, and the denial that followed them."""
        for sent in range(30):
            if denial := await self.does(text):
                return sent, denial
        return None, None
