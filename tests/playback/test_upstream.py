import json
import re
import time

import pytest

from mitmcodex.playback.history import History
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.playback.upstream import Playback
from mitmcodex.protocol import events, sse
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request

OLD, NEW = "01a2ac70-e81c-73c3-9a5c-f840ff1dc5dc", "01b3bd81-f92d-74d4-8b6d-0951002ed6ed"


def ask(*items, folder="/app", day="2025-01-01", base="You are Codex.", **fields):
    context = f"<environment_context><cwd>{folder}</cwd><current_date>{day}</current_date></environment_context>"
    given = [Item.message("user", item) if isinstance(item, str) else Item.of(item) for item in items]
    return Request(items=(Item.message("developer", base), Item.message("user", context), *given)).with_fields(**fields)


def output(text):
    return {"type": "function_call_output", "call_id": "call_1", "output": text}


def image(url):
    return {"role": "user", "content": [{"type": "input_image", "image_url": url}]}


def turn(request, *stream, name="turn 1", **fields):
    body = sse.encode([*stream, Event.make(events.COMPLETED, response={"id": name})])
    history = History.of(request, Matcher())
    fields = {"status": 200, "body": body, **fields}
    return RecordedTurn(name=name, route=request.route, model=request.model, history=history, headers={}, **fields)


async def play(playback, request):
    answer = await playback.respond(request, Credentials())
    return [event.json() async for batch in answer.batches for event in batch]


@pytest.mark.parametrize(
    ("recorded", "live"),
    [
        (ask("Read /app/x"), ask("Read /srv/x", folder="/srv")),
        (ask("Plan 2025-01-01"), ask("Plan 2026-02-03", day="2026-02-03")),
        (ask("hi", model="a", tools=[1]), ask("hi", base="You are new.", model="b", tools=[2])),
        (ask("hi"), Request(items=ask("hi").items[1:]).with_fields(instructions="You are old.")),
        (ask(output("Chunk ID: ab1\nWall time: 0.1 seconds")), ask(output("Chunk ID: cd2\nWall time: 12.5 seconds"))),
        (ask(output(f"{OLD} at 2025-01-01T10:00:00Z")), ask(output(f"{NEW} at 2026-02-03T11:22:33.4Z"))),
    ],
)
def test_what_changes_from_run_to_run_is_ignored_unless_the_match_is_strict(recorded, live):
    assert Matcher().key(recorded).entries == Matcher().key(live).entries
    is_only_timing = "Wall time" in live.items[-1].text
    assert (Matcher(True).key(recorded).entries == Matcher(True).key(live).entries) == is_only_timing


@pytest.mark.parametrize(
    ("recorded", "live"),
    [
        (ask("Add 2 and 2"), ask("Add 2 and 3")),
        (ask("What happened on 1969-07-20?"), ask("What happened on 1989-11-09?")),
        (ask(f"Delete {OLD}"), ask(f"Delete {NEW}")),
        (ask("Read /apple"), ask("Read /srvle", folder="/srv")),
        (ask(output("Process exited with code 0")), ask(output("Process exited with code 1"))),
        (ask("one", "two"), ask("two")),
        (ask(image("data:a")), ask(image("data:b"))),
        (ask({"role": "developer", "content": "Be brief."}), ask({"role": "developer", "content": "Be long."})),
        (ask({"type": "from_the_future", "n": 1}), ask({"type": "from_the_future", "n": 2})),
        (ask("hi", text={"format": {"name": "a"}}), ask("hi", text={"format": {"name": "b"}})),
    ],
)
async def test_a_change_that_matters_is_a_miss(recorded, live):
    playback = Playback(Matcher(), [turn(recorded)])
    assert await play(playback, recorded)
    with pytest.raises(Failure, match="replay miss") as raised:
        await play(playback, live)
    assert (raised.value.status, raised.value.code) == (400, "invalid_prompt")


@pytest.mark.parametrize("fixed", ["2025-01-01", "2026-02-03"])
async def test_a_fixed_date_matches_even_if_it_is_the_day_of_one_run(fixed):
    assert await play(Playback(Matcher(), [turn(ask(f"Due {fixed}"))]), ask(f"Due {fixed}", day="2026-02-03"))


def test_a_users_pattern_is_ignored():
    matcher = Matcher(ignored=(re.compile(r"in \d+ms"),))
    one, other, failed = (matcher.key(ask(output(t))) for t in ("ok in 5ms", "ok in 17ms", "bad in 5ms"))
    assert one == other != failed


async def test_the_diff_is_against_the_nearest_turn_and_shows_the_change_in_a_long_line():
    padding = "word " * 500
    turns = [turn(ask(text), name=text[-5:]) for text in ("Quite another", f"{padding}apple", "Third")]
    with pytest.raises(Failure) as raised:
        await play(Playback(Matcher(), turns), ask(f"{padding}apply"))
    assert re.search(r"nearest is apple:.*\n- \.\.\.[ word]+apple\n\+ \.\.\.[ word]+apply", raised.value.message, re.S)


async def test_equal_requests_get_their_answers_in_order_and_then_the_last():
    refusal = turn(ask("hi"), status=429, body=b'{"error":{"message":"Slow down."}}')
    playback = Playback(Matcher(), [refusal, turn(ask("hi"), name="a"), turn(ask("hi"), name="b")])
    with pytest.raises(Failure, match="Slow down"):
        await play(playback, ask("hi"))
    assert [(await play(playback, ask("hi")))[-1]["response"]["id"] for _ in range(3)] == ["a", "b", "b"]


async def test_a_call_gets_the_live_folder_and_handles_in_its_deltas_too():
    arguments = json.dumps({"workdir": "/app", "cmd": "ls /apple /usr/app", "session_id": 111, "agent": OLD})
    pieces = [arguments[:15], arguments[15:]]
    stream = [Event.make("response.function_call_arguments.delta", item_id="fc_1", delta=piece) for piece in pieces]
    stream.append(Event.make(events.ITEM_DONE, item={"type": "function_call", "arguments": arguments}))
    playback = Playback(Matcher(), [turn(ask(output(f"session ID 111 of {OLD}")), *stream)])
    first, second, done, _ = await play(playback, ask(output(f"session ID 22222 of {NEW}"), folder=r"C:\new"))
    assert first["delta"] + second["delta"] == done["item"]["arguments"]
    live = {"workdir": r"C:\new", "cmd": "ls /apple /usr/app", "session_id": 22222, "agent": NEW}
    assert json.loads(done["item"]["arguments"]) == live


async def test_a_client_that_does_not_steer_where_the_recording_did_gets_a_miss():
    misses = []
    playback = Playback(Matcher(), [turn(ask("hi"), stopped=True)], patience=0.01, on_miss=misses.append)
    with pytest.raises(Failure, match="steering or stopping"):
        await play(playback, ask("hi"))
    assert len(misses) == 1


async def test_pacing_is_an_option():
    def paced(milliseconds):
        return [turn(ask("hi"), events.KEEPALIVE, pacing=[(0, 0), (milliseconds, 1)])]

    assert len(await play(Playback(Matcher(), paced(10**9)), ask("hi"))) == 2
    started = time.monotonic()
    assert len(await play(Playback(Matcher(), paced(2 * 10**6), speed=10**4), ask("hi"))) == 2
    assert time.monotonic() - started >= 0.18


@pytest.mark.parametrize(
    ("recorded", "live"),
    [("3 files scrubbed", "3 files deleted"), ("Owner: scrubbed1@example.com", "Owner: none")],
)
async def test_only_a_fake_stands_for_other_text_and_an_email_only_for_an_email(recorded, live):
    with pytest.raises(Failure, match="replay miss"):
        await play(Playback(Matcher(), [turn(ask(output(recorded)))]), ask(output(live)))
