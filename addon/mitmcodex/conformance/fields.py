"""The checks on what travels beside the text: settings, ids, headers and token counts."""

from mitmcodex.conformance import items
from mitmcodex.conformance.endings import quote
from mitmcodex.conformance.items import answer, user
from mitmcodex.conformance.judging import (
    gist,
    input_of,
    require_answered,
    require_history,
)
from mitmcodex.conformance.player import LITE, LITE_KEY, Thread, Turn
from mitmcodex.conformance.scenarios import Step, chat
from mitmcodex.conformance.stage import Failed, Skipped, Stage
from mitmcodex.protocol.headers import TURN_STATE
from mitmcodex.protocol.jsontext import as_object
from mitmcodex.testing import Received


async def token_counts(stage: Stage) -> None:
    async with Thread(stage) as thread:
        turn = await chat("Count the tokens of this message.", "Done.").play(thread)
    require_answered(turn)
    usage = as_object(turn.events[-1].get("response")).get("usage")
    if not as_object(usage).get("total_tokens"):
        raise Failed(
            f"response.completed should have had the backend's token counts, but its usage was {quote(usage)}."
        )


async def sealed_ids(stage: Stage) -> None:
    first, second = await _two_requests(stage)
    sealed = first.produced[0]
    for item in input_of(second.seen[-1]):
        if item.get("encrypted_content") == sealed["encrypted_content"] and item.get("id") not in (None, sealed["id"]):
            raise Failed(f"The model should have seen its reasoning as {sealed['id']}, but it was {quote(item['id'])}.")


async def cache_headers(stage: Stage) -> None:
    turns = await _two_requests(stage)
    for name in ("session-id", "thread-id"):
        _require_steady(f"{name} header", [turn.seen[-1].headers.get(name) for turn in turns])
    _require_steady("prompt_cache_key", [turn.seen[-1].body.get("prompt_cache_key") for turn in turns])


async def cache_prefix(stage: Stage) -> None:
    def prompt(seen: Received) -> list[object]:
        instructions = [one.content for one in map(gist, input_of(seen)) if one.kind == "developer"]
        return [seen.body.get("instructions"), seen.body.get("tools"), *instructions]

    first, second = (prompt(turn.seen[-1]) for turn in await _two_requests(stage))
    for was, now in zip(first, second, strict=False):
        if was != now:
            raise Failed(f"Request 2 should have begun as request 1 did, but {quote(was)} became {quote(now)}.")


async def turn_state(stage: Stage) -> None:
    async with Thread(stage) as thread:
        require_answered(await Step([user("Work on it.")], [answer("Working.", "commentary")]).play(thread))
        if not thread.turn_state:
            raise Skipped(f"The proxy gives Codex no {TURN_STATE}, so Codex has none to send back.")
        if not thread.turn_state.startswith("state-of-"):
            raise Skipped(f"The proxy gives Codex an {TURN_STATE} of its own.")
        turn = await Step([items.developer("Go on.")], [answer("Done.")]).play(thread)
    require_answered(turn)
    if (got := _header_or_key(turn.seen[-1], TURN_STATE, TURN_STATE)) != thread.turn_state:
        raise Failed(f"The backend should have got its {TURN_STATE} back, but it got {quote(got)}.")


async def settings(stage: Stage) -> None:
    async with Thread(stage) as thread:
        for change in ({}, {"reasoning": {"effort": "high"}, "service_tier": "priority"}):
            thread.settings |= change
            thread.parent_id = None  # Codex sends a full request after a change
            turn = await chat(f"Message {len(thread.turns) + 1}.", f"Answer {len(thread.turns) + 1}.").play(thread)
            await require_history(stage, turn)
            require_answered(turn)
            for name, value in thread.settings.items():
                if not _holds(got := turn.seen[-1].body.get(name), value):
                    raise Failed(f"Request {turn.number} should have had {name} {quote(value)}, but had {quote(got)}.")


async def lite_tools(stage: Stage) -> None:
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": [items.SCRIPT_TOOL]}]
    async with Thread(stage) as thread:
        thread.is_lite = True
        del thread.settings["tools"]
        offer = {"type": "additional_tools", "role": "developer", "tools": tools}
        turn = await Step([offer, user("Which tools have you?")], [answer("One.")]).play(thread)
    require_answered(turn)
    seen = turn.seen[-1]
    if not _holds(input_of(seen), [offer]):
        raise Failed(f"The model should have seen the additional_tools item, but saw {quote(input_of(seen))}.")
    if _header_or_key(seen, LITE, LITE_KEY) != "true":
        raise Failed(f"The backend should have got {LITE}: true, but it got no such header.")


async def _two_requests(stage: Stage) -> list[Turn]:
    async with Thread(stage) as thread:
        opening = Step([items.developer("Be kind."), user("One.")], [items.reasoning("Counting."), answer("Two.")])
        for step in (opening, chat("Three.", "Four.")):
            require_answered(await step.play(thread))
    return thread.turns


def _require_steady(what: str, values: list[object]) -> None:
    """A proxy may put a value of its own in place of Codex's, if it keeps to that value."""
    if not values[0] or values[0] != values[1]:
        got = " and then ".join(quote(value) if value else "none" for value in values)
        raise Failed(f"The backend should have got the same {what} with both requests, but it got {got}.")


def _header_or_key(seen: Received, header: str, key: str) -> object:
    return as_object(seen.body.get("client_metadata")).get(key) or seen.headers.get(header)


def _holds(got: object, sent: object) -> bool:
    """Whether `got` has all that was sent. It may have more."""
    if isinstance(sent, dict):
        return isinstance(got, dict) and all(_holds(got.get(key), value) for key, value in sent.items())
    if isinstance(sent, list):
        return isinstance(got, list) and all(any(_holds(one, value) for one in got) for value in sent)
    return got == sent
