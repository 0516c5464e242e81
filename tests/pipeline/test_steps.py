"""Random conversations through the real transcript, pipeline and pool, against a simple model of both ends."""

import asyncio
import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import attrs
import httpx
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.accounts import retry
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.pool import Pool
from mitmcodex.accounts.store import Store
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.conversation.transcript import Transcript
from mitmcodex.pipeline.cancellation import CancelScope, Interrupted
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.protocol.compression import zstd
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.routes import Backends
from mitmcodex.upstream.https import Https

REFUSALS = {"limit": (429, "usage_limit_reached"), "burst": (429, "slow"), "down": (503, "down"), "bad": (400, "bad")}


@attrs.frozen
class Response:
    """What the backend does with one request."""

    ending: str
    items: int
    chunk: int


@attrs.frozen
class Step:
    """What the client does: one frame."""

    items: int
    prewarm: bool
    full: bool
    interrupt_after: int | None
    responses: list[Response]


endings = st.sampled_from(["completed", "unstreamed", "cut", "stall", "overloaded", *REFUSALS])
responses = st.builds(Response, endings, st.integers(0, 3), st.sampled_from([1, 7, 100, 10_000]))
rarely = st.integers(0, 5).map(lambda roll: roll == 5)
steps = st.builds(
    Step, st.integers(0, 2), rarely, rarely, st.none() | st.integers(0, 5), st.lists(responses, max_size=3)
)


class Backend:
    def __init__(self):
        self.script, self.inputs, self.numbers = [], [], itertools.count()
        self.on_stall = None

    def __call__(self, request):
        if request.method == "GET":
            return httpx.Response(404)
        self.inputs.append([item["id"] for item in json.loads(zstd.decompress(request.content))["input"]])
        plan = self.script.pop(0) if self.script else Response("completed", 1, 10_000)
        if plan.ending in REFUSALS:
            status, kind = REFUSALS[plan.ending]
            return httpx.Response(status, json={"error": {"type": kind, "message": kind}})
        return httpx.Response(200, content=self.stream(plan))

    async def stream(self, plan):
        response = {"id": f"resp_{next(self.numbers)}", "output": []}
        items = [{"type": "message", "role": "assistant", "id": f"msg_{next(self.numbers)}"} for _ in range(plan.items)]
        events = [{"type": "response.created", "response": dict(response)}]
        if plan.ending == "unstreamed":
            response["output"] = items
        else:
            events += [{"type": f"response.output_item.{kind}", "item": i} for i in items for kind in ("added", "done")]
        if plan.ending in ("completed", "unstreamed"):
            events.append({"type": "response.completed", "response": response})
        elif plan.ending == "overloaded":
            events.append({"type": "response.failed", "response": {"error": {"code": "server_is_overloaded"}}})
        data = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
        for start in range(0, len(data), plan.chunk):
            yield data[start : start + plan.chunk]
        if plan.ending == "stall":
            asyncio.get_running_loop().call_soon(self.on_stall)
            await asyncio.Event().wait()


@attrs.define
class Listener:
    scope: CancelScope
    interrupt_after: int | None
    events: list = attrs.field(factory=list)
    endings: int = 0

    async def begin(self, turn):
        pass

    async def send(self, batch):
        self.events += [event.json() for event in batch]
        if self.interrupt_after is not None and len(self.events) > self.interrupt_after:
            self.scope.cancel(Interrupted())
        await asyncio.sleep(0)
        return batch

    async def end(self, turn, ending):
        self.endings += 1


async def converse(plan, cache):
    backend = Backend()
    https = Https(httpx.MockTransport(backend), Backends("http://127.0.0.1:9/codex", "http://127.0.0.1:9/v1"))
    pool = Pool(cache, print)
    pool.configure((), None, https.fetch, 0)
    pipeline = Pipeline(https, Chain(), pool)
    transcript, history, parent = Transcript("socket", {}), [], None
    for number, step in enumerate(plan):
        new = [f"user_{number}_{index}" for index in range(step.items)]
        full = step.full or parent is None
        frame = {
            "type": "response.create",
            "input": [{"id": id_} for id_ in (history + new if full else new)],
            "previous_response_id": None if full else parent,
            "generate": not step.prewarm,
        }
        client = Listener(CancelScope(), step.interrupt_after)
        backend.script, backend.inputs = list(step.responses), []
        backend.on_stall = lambda client=client: client.scope.cancel(Interrupted())
        turn = transcript.begin(json.dumps(frame).encode())
        await pipeline.run(turn, Credentials(), client.scope, client, None)
        transcript.end(turn)

        assert client.endings == 1
        assert not (turn.failure and turn.failure.code in ("proxy_error", "previous_response_not_found"))
        assert [event["type"] for event in client.events].count("response.created") <= 1
        assert all(seen == history + new for seen in backend.inputs)
        assert not (step.prewarm and backend.inputs)
        if not turn.failure:
            history += new + [e["item"]["id"] for e in client.events if e["type"] == "response.output_item.done"]
            parent = turn.reply.terminal.json()["response"]["id"]
        assert [item.id for item in transcript.items] == history
    transcript.close()
    assert transcript.budget.used == 0


@given(st.lists(steps, min_size=1, max_size=8))
def test_no_item_is_ever_lost_doubled_or_reordered_and_no_turn_hangs(plan):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(retry, "BACKOFF", (0, 0)):
        cache = StoreCache(Path(folder, "accounts.db"))
        with Store(cache.path, durable=False) as store:
            for name in "abc":
                store.add(Account(name, Login({"tokens": {"access_token": name, "refresh_token": name}})))
        try:
            asyncio.run(asyncio.wait_for(converse(plan, cache), 30))
        finally:
            cache.close()
