"""Run the checks one after another, and turn each outcome into a result."""

import asyncio
import inspect
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Literal
from xml.etree.ElementTree import Element, SubElement

import attrs

from mitmcodex.conformance.checks import CHECKS, FIRST, Check
from mitmcodex.conformance.stage import Failed, Skipped, Stage
from mitmcodex.protocol.text import one_line, printable
from mitmcodex.replay.junit import encode

SUITE = "mitmcodex check-proxy"


@attrs.frozen
class Result:
    name: str
    result: Literal["pass", "fail", "skip"]
    message: str = ""
    seconds: float = 0.0


class NotReached(Exception):
    """The first request did not reach the fake backend, so nothing more may be sent."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.message)
        self.result = result


def run(stage: Stage, only: Collection[str] = ()) -> Iterator[Result]:
    """Yield the result of each check, or of those named. The first request is always sent. Raises `NotReached`."""
    before = len(stage.backend.requests)
    first = _run(stage, FIRST)
    paths = [seen.path.partition("?")[0] for seen in stage.backend.requests[before:]]
    if not any(path.endswith("/responses") for path in paths):
        raise NotReached(attrs.evolve(first, result="fail", message=_directions(stage, first, paths)))
    if not only or FIRST.name in only:
        yield first
    for check in CHECKS[1:]:
        if not only or check.name in only:
            yield _run(stage, check)


def junit(results: Sequence[Result]) -> bytes:
    counts = Counter(result.result for result in results)
    totals = {"tests": len(results), "failures": counts["fail"], "errors": 0, "skipped": counts["skip"]}
    attributes = {"name": SUITE, **{name: str(count) for name, count in totals.items()}}
    root = Element("testsuites", attributes)
    suite = SubElement(root, "testsuite", attributes)
    for result in results:
        case = SubElement(suite, "testcase", classname=SUITE, name=result.name, time=f"{result.seconds:.3f}")
        if result.result != "pass":
            tag = "failure" if result.result == "fail" else "skipped"
            SubElement(case, tag, message=result.message).text = result.message
    return encode(root)


def _run(stage: Stage, check: Check) -> Result:
    start = time.monotonic()
    stage.hangs.append(False)
    is_hurried = stage.patience < stage.timeout
    try:
        if inspect.iscoroutine(playing := check.play(stage)):
            asyncio.run(playing)
        result = Result(check.name, "pass")
    except Skipped as reason:
        result = Result(check.name, "skip", str(reason))
    except Failed as fault:
        doubt = f" The wait was cut short after earlier hangs, so confirm this with --only {check.name}."
        message = f"{fault}{doubt if is_hurried and stage.hangs[-1] else ''}\nHow a user would notice: {check.symptom}"
        result = Result(check.name, "fail", message)
    except Exception as error:  # a proxy can send anything, and the other checks must still run
        result = Result(check.name, "fail", f"The check broke off on what it got: {one_line(repr(error))}")
    message = printable(result.message.replace(stage.login.access_token, "[Codex's login]"))
    return attrs.evolve(result, message=message, seconds=time.monotonic() - start)


def _directions(stage: Stage, first: Result, paths: list[str]) -> str:
    origin = stage.backend.url
    other = "".join(f" The fake got {one_line(path, 100)}, which does not end in /responses." for path in paths[-1:])
    return (
        f"The first request did not reach the fake backend, so nothing more was sent.{other}\n"
        f"{first.message.partition('\n')[0]}\n"
        f"Start the proxy at {stage.url}, with {origin}/backend-api/codex as its upstream in place of "
        f"https://chatgpt.com/backend-api/codex, or {origin}/v1 in place of https://api.openai.com/v1. "
        "If it needs an account, --write-login makes one up. If it wants a key from Codex, give --api-key."
    )
