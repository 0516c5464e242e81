"""Who pays, over generated histories of limits, faults, restarts and a usage route that is down, slow or wrong.

The pool and its store are real. What was paid is read from the fake accounts' own bills.
"""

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
from mitmcodex.accounts.quota import tracker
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
ROUTE_FAULTS = ("down", "hangs", "lags", "hides credits", "denies credits")

names, models = st.sampled_from(NAMES), st.sampled_from(MODELS)
members = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["plan", "plan", "credits", "credits", "seat", "named seat", "key"]),
        "route": st.sampled_from([None, None, *ROUTE_FAULTS]),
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
        st.tuples(st.just("route"), names, st.sampled_from([None, *ROUTE_FAULTS])),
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
    routes: dict = attrs.field(factory=dict)
    """What is wrong with each account's usage route."""
    last_usage: dict = attrs.field(factory=dict)
    told: set = attrs.field(factory=set)
    """The accounts of which the pool has had true figures."""
    now: float = 1_800_000_000.0
    fills: bool = False
    was_foreseen: bool = True
    """Whether the pool had true figures of the last account that answered, before it did."""
    asked: list = attrs.field(factory=list)

    def time(self):
        self.now += 0.001
        return self.now

    def is_included(self, name, model):
        return not (self.accounts[name].api_key or self.accounts[name].is_full_for(model))

    def bill(self):
        return sum(account.billed for account in self.accounts.values())

    def reset(self, name):
        account = self.accounts[name]
        account.used_percent = account.model_limits[MODELS[1]] = 0
        account.resets_at += 600

    async def usage(self, account):
        fault, usage = self.routes[account.name], account.usage()
        if fault == "hangs":
            await asyncio.Event().wait()
        if fault == "down":
            return httpx.Response(503)
        if fault == "lags" and account.name in self.last_usage:
            usage = self.last_usage[account.name]
        elif fault in ("hides credits", "denies credits"):
            usage["credits"] = None if fault == "hides credits" else {"has_credits": False}
            for limit in filter(None, [usage["rate_limit"], usage["additional_rate_limits"][0]["rate_limit"]]):
                limit |= {"allowed": True, "limit_reached": False}
        else:
            self.told.add(account.name)
        self.last_usage[account.name] = usage
        return httpx.Response(200, json=usage)

    async def __call__(self, request):
        account = next(a for a in self.accounts.values() if request.headers["authorization"].endswith(a.access_token))
        if request.method == "GET":
            return await self.usage(account) if request.url.path.endswith("/usage") else httpx.Response(404)
        body = decompress(request.content, request.headers.get("content-encoding", ""), 2**20)
        model = json.loads(body)["model"]
        self.asked.append(account.name)
        if refusal := rules.over_limit(account, model):
            return httpx.Response(refusal.status, json=refusal.body, headers=refusal.headers)
        if trouble := self.troubles.get(account.name):
            return httpx.Response(TROUBLES[trouble][0], json={"error": {"code": TROUBLES[trouble][1]}})
        account.charge(model)
        self.was_foreseen = account.name in self.told
        self.told.add(account.name)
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
    log, last, unheard_resets = [], {}, set()
    with contextlib.ExitStack() as stores:
        for action, *what in [("restart",), *(step for pair in history for step in pair)]:
            if action == "restart":
                stores.close()
                pool, started = Pool(stores.enter_context(contextlib.closing(StoreCache(path))), log.append), len(log)
                pool.configure(only, None, https.fetch, 0)
                billed_since_start = set()
            elif action == "reset":
                world.reset(what[0])
                if world.routes[what[0]]:
                    unheard_resets.add(what[0])
            elif action == "route":
                world.routes[what[0]] = what[1]
                unheard_resets |= {what[0]} if what[1] else set()
            elif action == "trouble":
                world.troubles[what[0]] = what[1]
            elif action == "wait":
                world.now += what[0]
            else:
                session, model, world.fills = what
                allowed = (bound if bound and session == "one" else set(NAMES) - bound) & set(only or NAMES)
                included = {name: world.troubles.get(name) for name in allowed if world.is_included(name, model)}
                included = {name: trouble for name, trouble in included.items() if name not in unheard_resets}
                world.asked, bill, told, said = [], world.bill(), set(world.told), len(log)
                turn = turn_of(session, model)
                await Pipeline(https, Chain(), pool).run(turn, Credentials(), CancelScope(), None, None)

                assert set(world.asked) <= allowed, "the user's choice holds"
                if turn.failure:
                    assert turn.failure.code != "proxy_error"
                    assert None not in included.values(), "included quota that can serve is found"
                    continue
                payer = world.asked[-1]
                member = pool_members[payer]
                if world.bill() > bill and member["kind"] == "seat" and not world.was_foreseen and world.routes[payer]:
                    # Only this answer could tell that the seat has no quota, so the account went last and is reported.
                    assert None not in (trouble for name, trouble in included.items() if name in told)
                    assert f"Paid use is possible on {payer}" in "".join(log[said:])
                elif world.bill() > bill:
                    assert member["allow_paid"], "money needs leave"
                    assert None not in included.values(), "nothing is paid for while included quota can serve"
                    assert "mystery" not in included.values(), "an unknown refusal never leads to money"
                    assert payer in paying(log[started:]), "the log says that paid use has begun"
                    billed_since_start.add((model, frozenset(allowed)))
                elif payer not in unheard_resets:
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
        mock.patch.object(tracker, "CHECK_TIMEOUT", 0.02),
        mock.patch("time.time", world.time),
    ):
        with Store(Path(folder, "accounts.db"), durable=False) as store:
            for name, member in pool_members.items():
                kind, folders = member["kind"], ("/srv/work",) * member["is_bound"]
                fake = FakeAccount(name, kind == "key", has_credits=kind == "credits", resets_at=1_800_017_000)
                if kind.endswith("seat"):
                    plan = "business" if kind == "seat" else "self_serve_business_usage_based"
                    fake = FakeAccount(name, plan=plan, usage_based=True, has_credits=True)
                world.routes[name] = member["route"]
                world.accounts[name], login = fake, Login(fake.auth_json())
                store.add(Account(name, login, True, member["priority"], 100, member["allow_paid"], folders=folders))
        asyncio.run(live(world, store.path, pool_members, only, history))
