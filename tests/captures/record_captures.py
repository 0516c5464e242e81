"""Record real Codex against the fake backend, into cassettes/. The flow files in recorded/ are never recorded again."""

from mitmcodex.testing import Codex, FakeBackend, Proxy
from tests.captures.scenarios import CASSETTES, SCENARIOS, model_of, prepare
from tests.support import SCRIPT


def record(name):
    options = {"codex_replay": CASSETTES / f"{name}.jsonl", "codex_record_mode": "all"}
    with (
        FakeBackend() as backend,
        Proxy(backend, options, script=SCRIPT) as proxy,
        Codex(proxy.base_url, backend, backend.account("me"), model=model_of(name)) as codex,
    ):
        prepare(name, backend, proxy)
        turns = SCENARIOS[name](codex)
        assert {turn.status for turn in turns} == {"completed"}, turns
        assert (codex.sockets, codex.retries, backend.rejections) == (1, 0, [])
        assert proxy.stop() == 0, proxy.output
        return proxy.wait_for("recorded .*")[0]


if __name__ == "__main__":
    for scenario in SCENARIOS:
        print(record(scenario))
