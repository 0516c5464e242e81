"""Who pays, over generated histories of limits, faults and restarts. The pool and its store are real."""

import asyncio
import contextlib
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import attrs
import httpx
from hypothesis import given, settings
from hypothesis import strategies as st

from mitmcodex.accounts import retry
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.pool import Pool
from mitmcodex.accounts.store import Store
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.conversation.turn import Turn
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.plugins.chain import Chain
from mitmcodex.protocol.compression import decompress
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.routes import Backends, Route
from mitmcodex.testing import FakeAccount, ScriptedClient, rules
from mitmcodex.upstream.https import Https

NAMES, MODELS = "abc", ("gpt-5.5", "gpt-5.3-codex-spark")
FOLDERS = {"one": "/srv/work/shop", "two": "/srv/workshop"}
TROUBLES = {"fault": (503, "server_is_overloaded"), "mystery": (403, "never_seen_before")}

names, models = st.sampled_from(NAMES), st.sampled_from(MODELS)
members = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["plan", "plan", "credits", "seat", "key"]),
        "priority": st.integers(0, 1),
        "allow_paid": st.sampled_from([True, True, False]),
        "is_bound": st.sampled_from([False] * 7 + [True]),
    }
)
turns = st.tuples(st.just("turn"), st.sampled_from(list(FOLDERS)), models, st.booleans())
histories = st.lists(
    st.one_of(
        turns,
        st.tuples(st.just("reset"), names),
        st.tuples(st.just("trouble"), names, st.sampled_from([None, *TROUBLES])),
        st.tuples(st.just("wait"), st.sampled_from([30, 400])),
        st.tuples(st.just("restart")),
    ).flatmap(lambda step: st.tuples(st.just(step), turns)),
    min_size=3,
    max_size=12,
)


@attrs.define
class World:
    """The backend, which knows the truth. A turn may fill the limit that it draws on, and its headers say so."""

    accounts: dict
    troubles: dict = attrs.field(factory=dict)
    now: float = 1_800_000_000.0
    fills: bool = False
    asked: list = attrs.field(factory=list)
    billed: bool = False

    def time(self):
        self.now += 0.001
        return self.now

    def is_included(self, name, model):
        return not (self.accounts[name].api_key or self.accounts[name].is_full_for(model))

    def __call__(self, request):
        account = next(a for a in self.accounts.values() if request.headers["authorization"].endswith(a.access_token))
        if request.method == "GET":
            return httpx.Response(200, json=account.usage())
        body = decompress(request.content, request.headers.get("content-encoding", ""), 2**20)
        model = json.loads(body)["model"]
        self.asked.append(account.name)
        if refusal := rules.over_limit(account, model):
            return httpx.Response(refusal.status, json=refusal.body, headers=refusal.headers)
        if trouble := self.troubles.get(account.name):
            return httpx.Response(TROUBLES[trouble][0], json={"error": {"code": TROUBLES[trouble][1]}})
        self.billed = not self.is_included(account.name, model)
        if self.fills and not account.api_key:
            if model in account.model_limits:
                account.model_limits[model] = 100
            else:
                account.used_percent = 100
        done = b'data: {"type":"response.completed","response":{"id":"resp_1"}}\n\n'
        return httpx.Response(200, content=done, headers=account.quota_headers(model))


async def live(world, path, pool_members, only, history):
    https = Https(httpx.MockTransport(world), Backends("http://127.0.0.1:9/codex", "http://127.0.0.1:9/v1"))
    bound = {name for name, member in pool_members.items() if member["is_bound"]}
    log, last = [], {}
    with contextlib.ExitStack() as stores:
        for action, *what in [("restart",), *(step for pair in history for step in pair)]:
            if action == "restart":
                stores.close()
                pool, started = Pool(stores.enter_context(contextlib.closing(StoreCache(path))), log.append), len(log)
                pool.configure(only, None, https.fetch, 0)
                billed_since_start = set()
            elif action == "reset":
                world.accounts[what[0]].used_percent = world.accounts[what[0]].model_limits[MODELS[1]] = 0
            elif action == "trouble":
                world.troubles[what[0]] = what[1]
            elif action == "wait":
                world.now += what[0]
            else:
                session, model, world.fills = what
                allowed = (bound if bound and session == "one" else set(NAMES) - bound) & set(only or NAMES)
                included = {name: world.troubles.get(name) for name in allowed if world.is_included(name, model)}
                world.asked, world.billed, said = [], False, len(log)
                turn = turn_of(session, model)
                await Pipeline(https, Chain(), pool).run(turn, Credentials(), CancelScope(), None, None)

                assert set(world.asked) <= allowed, "the user's choice holds"
                if turn.failure:
                    assert turn.failure.code != "proxy_error"
                    assert None not in included.values(), "included quota that can serve is found"
                    continue
                payer = world.asked[-1]
                if world.billed:
                    assert pool_members[payer]["allow_paid"], "money needs leave"
                    assert None not in included.values(), "nothing is paid for while included quota can serve"
                    assert "mystery" not in included.values(), "an unknown refusal never leads to money"
                    assert payer in paying(log[started:]), "the log says that paid use has begun"
                    billed_since_start.add((model, frozenset(allowed)))
                else:
                    assert not paying(log[said:])
                    billed_since_start.discard((model, frozenset(allowed)))
                    assert billed_since_start or not paying(log[started:]), "the log says that it has stopped"
                before, since = last.get((session, model), (payer, 0))
                moves = [line for line in log[since:] if line.startswith(f"Thread {session} moves")]
                assert before == payer or f" to {payer}:" in "".join(moves), "the payer never changes in silence"
                last[session, model] = payer, len(log)


def turn_of(session, model):
    context = ScriptedClient.user(f"<environment_context><cwd>{FOLDERS[session]}</cwd></environment_context>")
    body = json.dumps({"model": model, "stream": True, "input": [context]}).encode()
    return Turn.posted(Route(), {"session-id": session}, body)


def paying(log):
    notices = re.findall(r"^Paid use (starts|stops) on (\w+):", "\n".join(log), re.MULTILINE)
    return {name for name, verb in {name: verb for verb, name in notices}.items() if verb == "starts"}


@settings(max_examples=100)
@given(st.fixed_dictionaries(dict.fromkeys(NAMES, members)), st.sampled_from([(), (), (), ("a", "b")]), histories)
def test_money_is_spent_last_with_leave_and_never_in_silence(pool_members, only, history):
    world = World({})
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(retry, "BACKOFF", ()),
        mock.patch("time.time", world.time),
    ):
        with Store(Path(folder, "accounts.db"), durable=False) as store:
            for name, member in pool_members.items():
                kind, folders = member["kind"], ("/srv/work",) * member["is_bound"]
                fake = FakeAccount(name, kind == "key", has_credits=kind == "credits", resets_at=1_800_017_000)
                if kind == "seat":
                    fake = FakeAccount(name, plan="business", usage_based=True, has_credits=True)
                world.accounts[name], login = fake, Login(fake.auth_json())
                store.add(Account(name, login, True, member["priority"], 100, member["allow_paid"], folders=folders))
        asyncio.run(live(world, store.path, pool_members, only, history))
