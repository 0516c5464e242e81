"""The check that holds a conversation with real Codex, which has a home of its own and only loopback URLs."""

import subprocess
import time

from yarl import URL

from mitmcodex.conformance.judging import Gist, gist, input_of, lint
from mitmcodex.conformance.stage import Failed, Skipped, Stage
from mitmcodex.protocol.addresses import is_loopback
from mitmcodex.protocol.text import one_line
from mitmcodex.testing import Codex, Received, find_codex

_ANSWERS = {"Remember the word heron.": "You said: Remember", "Run echo kestrel": "It printed:", "Thanks.": "You said:"}


def converse(stage: Stage) -> None:
    url = URL(stage.url)
    if not ((program := find_codex()) and program.is_file()):
        raise Skipped("Codex is not installed. Put it on PATH, or name it in MITMCODEX_CODEX.")
    if url.scheme != "http" or not is_loopback(url.host or ""):
        raise Skipped("Real Codex is run only against an http URL on loopback.")
    before, limit = len(stage.backend.turns), stage.timeout + 3 * stage.patience
    codex = Codex(
        stage.url,
        stage.backend,
        stage.login,
        model=stage.model,
        config={"sandbox_mode": "read-only"},  # the proxy can put any command in the model's mouth
        env={"NO_PROXY": f"127.0.0.1,{url.host}"},
    )
    with codex:
        try:
            codex.new_thread()
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            raise Skipped(f"The installed Codex does not start: {one_line(str(error))}") from None
        codex.deadline = time.monotonic() + limit
        try:
            for question, expected in _ANSWERS.items():
                turn = codex.ask(question)
                _require_whole_history(stage.backend.turns[before:])
                if turn.status != "completed" or not turn.answer.startswith(expected):
                    got = one_line(turn.error or turn.answer) or "nothing"
                    raise Failed(f'Codex should have shown the answer to "{question}", but it showed: {got}')
        except TimeoutError:
            stage.hangs[-1] = True
            raise Failed(f"The conversation should have ended in {limit:.3g} s. Retries: {codex.retries}.") from None
        if codex.retries or codex.sockets > 1:
            raise Failed(
                f"Codex should have needed no retry and at most one socket. Retries: {codex.retries}. "
                f"Sockets: {codex.sockets}."
            )


def _require_whole_history(requests: list[Received]) -> None:
    produced: list[Gist] = []
    for number, seen in enumerate(requests, start=1):
        saw = [gist(item) for item in input_of(seen)]
        if missing := [one for one in produced if one not in saw]:
            listed = ", ".join(map(str, missing))
            raise Failed(f"In request {number}, the model should have seen its earlier items. Missing: {listed}.")
        if faults := lint(seen):
            raise Failed(f"Request {number} should have held each item once, and each call's output. {faults[0]}")
        if any(one.kind == "user" for one in saw):
            produced += map(gist, seen.output)
