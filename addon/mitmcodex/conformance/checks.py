"""Every check, in the order in which they run.

Those in which the backend fails come last, and the mildest first, since a pool may bench an account for an error.
"""

import time
from collections.abc import Awaitable, Callable

import attrs

from mitmcodex.conformance import fields, items, plays, real_codex
from mitmcodex.conformance.endings import Ending
from mitmcodex.conformance.items import answer, output, reasoning, user
from mitmcodex.conformance.scenarios import Conversation, Failure, Play, Step, chat, in_posts_too
from mitmcodex.conformance.stage import Stage
from mitmcodex.protocol.errors import USAGE_LIMIT
from mitmcodex.testing import Received, Reply


@attrs.frozen
class Check:
    name: str
    symptom: str
    """How a user would notice the fault."""
    play: Callable[[Stage], Awaitable[None] | None]
    """Raises `Failed` or `Skipped`."""


_LS, _PWD, _SCRIPT = items.shell_call("ls"), items.shell_call("pwd"), items.script_call("text(await tools.view())")
_INTRODUCTION = [chat("My name is Ada.", "Hello, Ada."), chat("Pick a bird.", "Heron."), chat("Which one?", "That.")]
_TOOLS = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
_FOLLOW_UP = chat("Go on.", "Going on.")
_PLANNING = [
    Step([user("Plan it.")], [reasoning("A plan."), answer("Planned.")]),
    Step([user("Check it.")], [reasoning("A check."), answer("Checked.")]),
    _FOLLOW_UP,
]
_LARGE = [
    Step(lambda: [user("A long log. " * 20_000, items.image(1150))], [answer("I see.")]),
    Step([user("Draw it.")], lambda: [items.generated_image(700)]),
    _FOLLOW_UP,
]
_REFUSAL = "This prompt was flagged."
_LIMIT_SECONDS = 2  # short, so that a pool is soon ready for another run


def _all_of(*parts: Play) -> Play:
    async def play(stage: Stage) -> None:
        for part in parts:
            await part(stage)

    return play


def _is_retried(ending: Ending) -> bool:
    return ending.kind == "retry"


def _is_acted_on(ending: Ending) -> bool:
    return ending.kind in ("retry", "stop")


def _shows_refusal(ending: Ending) -> bool:
    return ending.kind == "stop" and _REFUSAL in f"{ending.error.get('message')} {ending.what}"


def _shows_limit(ending: Ending) -> bool:
    is_limit = (ending.status, ending.error.get("type")) == (429, USAGE_LIMIT)
    return is_limit and isinstance(ending.error.get("resets_at"), int)


def _error_event(seen: Received) -> Reply:
    """An `error` event has a status only on a socket."""
    error = {"type": "server_error", "code": "server_error", "message": "Something went wrong."}
    return Reply(events=[{"type": "error", "error": error, **({"status": 500} if seen.transport == "socket" else {})}])


async def _usage_limit(stage: Stage) -> None:
    def refuse(_: Received) -> Reply | None:
        resets_at = stage.limit_resets_at = stage.limit_resets_at or int(time.time()) + _LIMIT_SECONDS
        error = {"type": USAGE_LIMIT, "plan_type": "pro", "resets_at": resets_at}
        return Reply.error(429, "The usage limit has been reached", None, **error) if time.time() < resets_at else None

    await Failure(refuse, f"a 429 of type {USAGE_LIMIT}, with a whole number as resets_at", _shows_limit)(stage)


FIRST = Check("first-request", "Codex does not answer at all.", plays.first_request)
CHECKS = (
    FIRST,
    Check(
        "answers-kept",
        "The model forgets what it said, and repeats itself. A proxy must take the answer from "
        "response.output_item.done, since the output of response.completed is empty.",
        Conversation(_INTRODUCTION, kinds=["assistant"]),
    ),
    Check(
        "prompts-kept",
        "The model forgets what the user said, or Codex's instructions.",
        Conversation(
            [Step([items.developer("Be kind."), user("Hi.")], [answer("Hi there.")]), *_INTRODUCTION[:2]],
            kinds=["user", "developer"],
        ),
    ),
    Check(
        "reasoning-kept",
        "The model loses its train of thought between steps, or the backend cannot decrypt it and refuses the turn.",
        _all_of(Conversation(_PLANNING, kinds=["reasoning"]), fields.sealed_ids),
    ),
    Check(
        "tool-calls-kept",
        "Turns fail or reconnect after a command, or the model runs it again.",
        Conversation(
            [
                Step([user("Look around.")], [_LS, _PWD]),
                Step([output(_LS, "a.py"), output(_PWD, "/project")], [_SCRIPT]),
                Step([output(_SCRIPT, [{"type": "input_text", "text": "print(1)"}])], [answer("I have looked.")]),
                _FOLLOW_UP,
            ],
            kinds=_TOOLS,
        ),
    ),
    Check(
        "items-in-order",
        "The model loses track of its searches, or takes its remarks for final answers.",
        Conversation(
            [
                Step(
                    [user("Look it up.")],
                    [
                        reasoning("Where?"),
                        answer("Searching.", "commentary"),
                        items.web_search("heron"),
                        answer("Found."),
                    ],
                ),
                _FOLLOW_UP,
            ],
            field="phase",
        ),
    ),
    Check(
        "completed-fallback",
        "Behind a gateway that lists the answer only in response.completed, the model forgets what it said.",
        Conversation(
            [chat("Pick a bird.", "Heron.", streams_items=False), _FOLLOW_UP],
            kinds=["assistant"],
            needs_socket="Codex keeps the history itself",
        ),
    ),
    Check(
        "answers-not-doubled",
        "Behind a backend that also lists the answer in response.completed, the model sees each answer twice.",
        Conversation([chat("Pick a bird.", "Heron.", repeats_items=True), _FOLLOW_UP]),
    ),
    Check(
        "empty-delta",
        "A turn breaks off when the model asks to go on by itself.",
        Conversation([Step([user("Work.")], [answer("Working.", "commentary")]), Step([], [answer("Done.")])]),
    ),
    Check(
        "prewarm",
        "Each new thread costs an extra request, or the model works without Codex's base instructions.",
        _all_of(
            plays.prewarm_is_free,
            Conversation([Step([items.developer("You are Codex.")], prewarm=True), _FOLLOW_UP], kinds=["developer"]),
        ),
    ),
    Check(
        "unknown-parent", "After a restart, the model forgets the conversation or the turn fails.", plays.unknown_parent
    ),
    Check(
        "compaction",
        "Compacting fails, loses the summary, or does not shrink the context.",
        Conversation(
            [
                *_INTRODUCTION[:2],
                Step([items.COMPACTION_TRIGGER], [items.COMPACTION]),
                Step([user("Carry on.")], [answer("Carrying on.")], after=[user("My name is Ada."), items.COMPACTION]),
                _FOLLOW_UP,
            ]
        ),
    ),
    Check("steering", "What the user types during an answer has to wait, or loses the work so far.", plays.steering),
    Check(
        "subagents",
        "Agents that work side by side get each other's history or answers, or wait for each other.",
        plays.subagents,
    ),
    Check(
        "settings-kept",
        "The chosen model, effort, speed or tools have no effect, or a change breaks the turn.",
        in_posts_too(_all_of(fields.settings, fields.lite_tools)),
    ),
    Check(
        "cache-headers",
        "The prompt cache misses, so turns are slower and use more quota.",
        in_posts_too(fields.cache_headers),
    ),
    Check("cache-prefix", "The prompt cache misses, so turns are slower and use more quota.", fields.cache_prefix),
    Check("turn-state", "The steps of one turn are not routed to the same server.", fields.turn_state),
    Check("token-counts", "The context meter is wrong, and Codex does not compact in time.", fields.token_counts),
    Check(
        "images-kept",
        "The model cannot see a pasted picture.",
        Conversation([Step([user("What is this?", items.image(8))], [answer("Noise.")]), _FOLLOW_UP]),
    ),
    Check(
        "large-frames",
        "A screenshot, a long history or a generated picture breaks the thread.",
        in_posts_too(Conversation(_LARGE, is_large=True)),
    ),
    Check(
        "line-separators",
        "An answer with U+2028 or the like in it is cut, or breaks the turn.",
        in_posts_too(plays.line_separators),
    ),
    Check(
        "split-text",
        "Letters beyond ASCII come out garbled now and then, or events go missing.",
        in_posts_too(plays.split_text),
    ),
    Check("streaming", "Nothing shows until the answer is whole, or it shows wrongly.", plays.streaming),
    Check("sent-once", "Each turn uses its quota more than once.", plays.sent_once),
    Check("one-ending", "The next turn ends at once, with no answer or with an old error.", plays.one_ending),
    Check("upgrade", "Each thread starts with seconds of reconnecting. Only a 426 is silent.", plays.upgrade),
    Check(
        "https-fallback",
        "A thread that has fallen back to HTTPS, as any may after an outage, fails. "
        "With a ChatGPT login, Codex compresses its POSTs with zstd.",
        _all_of(
            Conversation(_PLANNING[:2], over_https=True),
            Conversation([_FOLLOW_UP], over_https=True, compresses=True),
        ),
    ),
    Check("hidden-reconnects", "Turns are slower, and Codex does not say why.", plays.hidden_reconnects),
    Check("real-codex", "Codex forgets, stalls or reconnects in an ordinary conversation.", real_codex.converse),
    Check("slow-first-byte", "Turns fail whenever the model thinks for long.", plays.slow_first_byte),
    Check("client-leaves", "After Esc, the model writes on and uses quota.", plays.client_leaves),
    Check("backend-closes", "After a pause, the next turn hangs or has lost its history.", plays.backend_closes),
    Check(
        "error-message",
        "Codex hangs for five minutes or retries in vain, and the user never reads the reason.",
        in_posts_too(
            Failure(
                lambda _: Reply.error(400, _REFUSAL, code="invalid_prompt"), "a 400 with its message", _shows_refusal
            )
        ),
    ),
    Check(
        "error-context-full",
        "Codex does not learn that the context is full, so it does not compact.",
        Failure(
            lambda _: Reply.failed("context_length_exceeded", "Your input exceeds the context window of this model."),
            "an error with the code context_length_exceeded",
            lambda ending: ending.kind == "stop" and ending.error.get("code") == "context_length_exceeded",
        ),
    ),
    Check(
        "cut-stream",
        "When the connection breaks, Codex hangs for five minutes, or takes half an answer for the whole.",
        in_posts_too(
            Failure(
                lambda _: Reply(text="This answer breaks off. " * 4, cut_after=8),
                "a 5xx or a closed connection, so that it retries",
                _is_retried,
                is_passing=True,
            )
        ),
    ),
    Check(
        "error-shape",
        "Codex hangs for five minutes. It ignores an error frame with no status, or whose error is not an object.",
        _all_of(
            Failure(lambda _: Reply(status=400, body={"detail": _REFUSAL}), "an error for a bare detail", _is_acted_on),
            Failure(_error_event, "an error for the stream's error event", _is_acted_on, is_passing=True),
        ),
    ),
    Check(
        "error-retried",
        "A gateway's error or a brief overload ends the turn, where a retry would have worked.",
        _all_of(
            Failure(
                lambda _: Reply(status=502, body="<html><h1>Bad gateway</h1></html>"),
                "a 5xx or a closed connection, so that it retries",
                _is_retried,
                is_passing=True,
            ),
            Failure(
                lambda _: Reply.error(503, "Overloaded.", {"retry-after": "1"}, code="server_is_overloaded"),
                "the 503 with its retry-after, or another error that it retries",
                _is_retried,
                is_passing=True,
            ),
        ),
    ),
    Check("error-usage-limit", "Codex retries or hangs, and does not say when the limit resets.", _usage_limit),
)
