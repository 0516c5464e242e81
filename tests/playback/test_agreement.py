"""A cassette drops and replaces only what matching ignores."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mitmcodex.playback.cassette import Cassette
from mitmcodex.playback.matching import Matcher
from mitmcodex.protocol.request import Request
from tests.display.test_pages import answer, turn_with, user

HANDLE = "01a2ac70-e81c-73c3-9a5c-f840ff1dc5dc"
FOLDERS = {"/srv/app": "/srv/app", "/srv/Jo's R&D": "/srv/Jo&apos;s R&amp;D"}
"""Each with its spelling in Codex's context."""

words = st.sampled_from([HANDLE, "session ID 77", "Wall time: 0.3 seconds", "2025-03-04", "ls", *FOLDERS])
texts = st.lists(words, min_size=1, max_size=3).map(" ".join)
makers = [
    user,
    answer,
    lambda text: {"type": "message", "role": "developer", "content": f"<permissions>{text}</permissions>"},
    lambda text: {"type": "function_call", "name": "run", "call_id": "call_x", "arguments": text},
    lambda text: {"type": "local_shell_call", "call_id": "call_y", "action": {"user": "me", "command": [text]}},
    lambda text: {"type": "function_call_output", "call_id": "call_x", "output": text},
    lambda text: {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": text},
    lambda text: {"type": "from_the_future", "note": text, "empty": None},
]
items = st.builds(lambda make, text: make(text), st.sampled_from(makers), texts)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(list(FOLDERS.values())), st.lists(items, max_size=5), st.booleans())
def test_a_request_matches_what_a_cassette_keeps_of_it(folder, history, strict):
    context = user(f"<environment_context><cwd>{folder}</cwd><shell>sh</shell></environment_context>")
    live = turn_with([context, *history])
    [(_, step)] = Cassette.of([live], full=strict).renumbered()
    kept, matcher = Request(fields=live.request.fields, items=step.adds), Matcher(strict)
    assert matcher.key(kept).entries == matcher.key(live.request).entries
    assert strict or not any(folder in item.text for item in step.adds)
