"""Flows to a recording and back, with nothing lost."""

import base64
import io
import json
import random

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.naming import named
from mitmcodex.captures.record import CapturedTurn, recorded_response
from mitmcodex.captures.recording import histories
from mitmcodex.conversation.transcript import Transcript
from mitmcodex.conversation.turn import Attempt, Turn, Verdict
from mitmcodex.mitm.files import flowfile
from mitmcodex.mitm.files.export import write_flow
from mitmcodex.protocol import errors
from mitmcodex.protocol.events import Event, item_done
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from tests.support import ROOT
from tests.support.recordings import decoded, encoded, everything

URL = "http://127.0.0.1:9/backend-api/codex/responses"
TRAPS = ['{"$":"i1"}', '"$"', "$", "...", '"deltas"', "\u2028é😀", "\ud800", '\\"\n', ",1,2" * 20, "word " * 60]
texts = st.lists(st.sampled_from(TRAPS) | st.text(max_size=8), max_size=3).map("".join)
odd = st.sampled_from([{"$": "i1"}, {"$": "..."}, {"$order": [0]}, {"like": "v1", "with": {}}, {"deltas": {}}, 1.50])
SPELLINGS = [{"separators": (",", ":"), "ensure_ascii": False}] * 3 + [{}, {"indent": 1}]
steps = st.fixed_dictionaries(
    {
        "thread": st.sampled_from(["main", "main", "subagent", ""]),
        "how": st.sampled_from(["delta", "delta", "delta", "compaction", "rewind", "post", "unknown", "garbage"]),
        "ending": st.sampled_from(["completed"] * 3 + ["steered", "refused", "cut", "left", "failover"]),
        "rewrite": st.sampled_from([None, None, 0, -1]),
        "image": st.booleans(),
        "said": texts,
        "answer": texts,
        "extra": st.none() | odd,
        "spelling": st.sampled_from(SPELLINGS),
        "seed": st.integers(0, 9),
    }
)


def spelt(value, step):
    try:
        return json.dumps(value, **step["spelling"]).encode()
    except UnicodeEncodeError:
        return json.dumps(value).encode()


def begin(step, transcript):
    chance, how = random.Random(step["seed"]), step["how"]
    content = [{"type": "input_text", "text": step["said"]}]
    if step["image"]:
        picture = base64.b64encode(chance.randbytes(300)).decode()
        content.append({"type": "input_image", "image_url": f"data:image/png;base64,{picture}"})
    items = [{"type": "message", "role": "user", "content": content, "extra": step["extra"]}]
    past = [item.json() for item in transcript.items]
    items = {"rewind": past[:-2], "post": past * 3, "compaction": [{"type": "compaction"}]}.get(how, []) + items
    metadata = {"turn_id": str(step["seed"]), "a": "x" * 130, "b": step["said"], "c": {"d": step["extra"]}}
    metadata["x-codex-turn-metadata"] = json.dumps(metadata, separators=(",", ":"))
    body = {"model": "m", "input": items, "stream": True, "tools": [{"name": "t" * 1100}], "text": step["extra"]}
    body["client_metadata"] = dict(chance.sample(list(metadata.items()), len(metadata)))
    if how == "post":
        return Turn.posted(Route(), transcript.handshake, spelt(body, step))
    parent = {"delta": transcript.response_id, "unknown": "resp_none"}.get(how)
    frame = spelt({"type": "response.create", **body, "previous_response_id": parent}, step)
    return transcript.begin(b"\xff" + frame if how == "garbage" else frame)


def stream(step, number):
    text, chance = step["answer"], random.Random(step["seed"])
    item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [{"text": text}]}
    response = {"id": f"resp_{number}", "tools": [{"name": "t" * 1100}], "usage": {"input_tokens": number}}
    yield {"type": "response.created", "response": response}
    for count, start in enumerate(range(0, len(text), 7)):
        varying = {"sequence_number": count, "obfuscation": "o" * chance.randrange(4)}
        yield {"type": "response.output_text.delta", "delta": text[start : start + 7], **varying}
    yield {"type": "response.output_text.done", "text": text, "extra": step["extra"], "deltas" * (number % 2): 1}
    yield {"type": "response.output_item.done", "item": item}
    yield from [step["extra"], "v2"][: step["seed"] - 7] if step["seed"] > 7 else ()
    if step["ending"] in ("completed", "failover"):
        yield {"type": "response.completed", "response": response | {"output": [item]}}


def answer(turn, step, number):
    if step["rewrite"] is not None:
        items = list(turn.request.items)
        items[step["rewrite"]] = Item.message("user", "[trimmed]")
        turn.rewrite(attrs.evolve(turn.sent, items=tuple(items)))
        turn.note_verdict(Verdict("trim", "request", "rewrite", "too long"))
    if step["ending"] == "failover":
        turn.note_attempt(Attempt("personal", 429, 0.25, "usage_limit_reached", "Spent."))
    turn.note_attempt(Attempt("work", 200, 0.5))
    turn.reply.headers = {"x-codex-primary-used-percent": str(number), "date": str(step["seed"])}
    if step["ending"] != "refused":
        turn.reply.deliver(turn.receive([Event.parse(spelt(each, step)) for each in stream(step, number)], number + 1))
    endings = {"steered": turn.interrupt, "left": turn.cancel, "completed": turn.conclude, "failover": turn.conclude}
    endings.get(step["ending"], lambda: turn.fail(errors.bad_gateway("it broke.")))()


def conversation(plan):
    transcripts = {}
    for number, step in enumerate(plan):
        thread = step["thread"]
        transcript = transcripts.setdefault(thread, Transcript(f"socket-{thread}", {"thread-id": thread}))
        turn = begin(step, transcript)
        turn.start(number + 0.125)
        if not turn.failure:
            answer(turn, step, number)
        if turn.socket:
            transcript.end(turn)
        status, headers, body = recorded_response(turn)
        yield CapturedTurn(
            meta=TurnMetadata.of(turn, number),
            started_at=turn.started_at,
            method="POST",
            url=URL,
            headers=turn.sent.headers,
            body=turn.sent.body,
            status=status,
            response_headers=headers,
            response_body=body,
        )


def through_flows(turns):
    file = io.BytesIO()
    for turn in turns:
        write_flow(file, turn)
    return list(flowfile.records(file, lambda done, size: None))


@settings(max_examples=120)
@given(st.lists(steps, min_size=1, max_size=9), st.booleans())
def test_any_conversation_survives_both_ways(plan, forgetful):
    original = through_flows(conversation(plan))
    recording = encoded(original)
    with pytest.MonkeyPatch.context() as patch:
        if forgetful:  # each history must be built again from its ancestors
            patch.setattr(histories, "_HELD", 1)
        read = decoded(recording)
    assert everything(read) == everything(original)
    assert everything(through_flows(read)) == everything(original)
    assert encoded(read) == recording
    assert all(isinstance(json.loads(line), dict) for line in recording.decode().split("\n")[:-1])


@pytest.mark.parametrize("name", ["tool-loop", "steering", "compaction", "failover"])
def test_real_codex_survives_both_ways(name):
    original = list(named(flowfile.read(ROOT / "tests" / "captures" / "recorded" / f"{name}.mitm")))
    recording = encoded(original)
    assert everything(through_flows(decoded(recording))) == everything(original)
    assert recording.count(b"Runs a command in a PTY") == 1


def test_a_prompt_of_real_codex_costs_under_3_kb_more_than_it_adds_to_the_history():
    """So 300 of them that reach 1 MB take less than 2 MB."""
    turns = list(flowfile.read(ROOT / "tests" / "captures" / "recorded" / "tool-loop.mitm"))
    cost, added = len(encoded(turns)) - len(encoded(turns[:-1])), turns[-1].body_size - turns[-2].body_size
    assert cost - added < 3000


def test_an_answer_that_is_nested_too_deeply_hides_no_turn():
    deep = b'{"type":"new","a":%b}' % (b"[" * 300 + b"]" * 300)
    meta = TurnMetadata(kind="turn", thread="t")
    first = CapturedTurn(meta=meta, started_at=0, method="POST", status=200, response_body=[item_done(0, deep)])
    second = attrs.evolve(first, body=Request(items=(Item(deep),)))
    assert [(turn.body, turn.events) for turn in decoded(encoded([first, second]))] == [
        (turn.body, turn.events) for turn in (first, second)
    ]


def test_a_text_is_written_once_and_an_edit_to_it_shows_everywhere():
    step = {"thread": "t", "how": "delta", "ending": "completed", "rewrite": None, "image": False, "extra": None}
    step |= {"spelling": SPELLINGS[0], "seed": 1, "said": "Go on.", "answer": "A pear. " + "word " * 40}
    recording = encoded(conversation([step, *[step | {"answer": "No."}] * 2]))
    assert recording.count(b"pear") == 1
    first, _, last = decoded(recording.replace(b"A pear", b"A pomegranate"))
    streamed = "".join(event.json()["delta"] for event in first.events if event.is_delta)
    assert streamed == first.reply.items[0].text == last.request.items[1].text == "A pomegranate. " + "word " * 40
