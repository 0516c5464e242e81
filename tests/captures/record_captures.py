"""Record real Codex against the fake backend, into recorded/. It never writes to frozen/."""

import tempfile
from pathlib import Path

from mitmcodex.testing import Codex, FakeBackend, Proxy
from tests.captures.scenarios import SCENARIOS, model_of, prepare
from tests.support import SCRIPT, mitmcodex

RECORDED = Path(__file__).with_name("recorded")


def record(name, target):
    with tempfile.TemporaryDirectory() as folder, FakeBackend() as backend:
        raw, prompt = Path(folder, "raw.mitm"), Path(folder, "prompt.md")
        prompt.write_text("You are a coding agent.", encoding="utf-8")  # in place of 20 kB in every turn
        config = {"model_instructions_file": str(prompt), "skills.include_instructions": False}
        with (
            Proxy(backend, arguments=["-w", raw], script=SCRIPT) as proxy,
            Codex(proxy.base_url, backend, backend.account("me"), model=model_of(name), config=config) as codex,
        ):
            prepare(name, backend, proxy)
            turns = SCENARIOS[name](codex)
            assert {turn.status for turn in turns} == {"completed"}, turns
            assert (codex.sockets, codex.retries, backend.rejections) == (1, 0, [])
        done = mitmcodex("scrub", raw, target, "--replace", codex.home.parent, "/workspace")
        assert done.returncode == 0, done.stderr
        return done.stdout


if __name__ == "__main__":
    for scenario in SCENARIOS:
        print(record(scenario, RECORDED / f"{scenario}.mitm"), end="")
