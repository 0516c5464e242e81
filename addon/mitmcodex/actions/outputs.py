"""Read what Codex wraps around a tool's output. Only that wrapping gives a status, never the words inside it."""

import re
from collections.abc import Collection, Iterator, Sequence

import attrs

from mitmcodex.actions.action import Status
from mitmcodex.actions.scripts import Script
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, content_texts, is_unknown_output
from mitmcodex.protocol.jsontext import as_list, as_object, as_text

_PREAMBLE = re.compile(
    r"(?:(?:Chunk ID:|Wall time|Process (?:exited|running) with|Exit code:|Original token count:|Total output lines:"
    r"|Script (?:completed|failed|running|terminated))[^\n]{0,200}\n){1,8}Output:(?:\n|\Z)"
).match
_ECHO = re.compile(r"Command: .*?\n(?=Chunk ID: \w+\nWall time)", re.DOTALL).match
"""Some versions first repeat the command, which may have many lines."""
_TRUNCATED = re.compile(r"\AWarning: truncated output[^\n]*\n(?:Total output lines: \d+\n)?\n?")
_EXIT_CODE = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d{1,10})$", re.MULTILINE).search
_RUNNING = re.compile(r"^(?:Process running with session|Script running with cell) ID (\S+)$", re.MULTILINE).search
_SCRIPT_STATES: dict[str, Status] = {"Script completed": "ok", "Script failed": "failed"}
_REFUSAL = re.compile(
    r"\w+ (?:verification )?failed(?::| for `)|failed in sandbox|execution error|failed to parse function arguments"
    r"|unsupported (?:custom tool )?call|approval policy is|(?:exec command |patch )?rejected(?::| by)"
    r"|unable to locate image|(?:err: )?tool call (?:error|failed)|command timed out|user rejected"
).match
_ABORTED = re.compile(r"(?:Wall time[^\n]{0,40}\n)?aborted(?: by user[^\n]{0,40})?").fullmatch
TIMINGS = re.compile(
    r"(Wall time:? |Chunk ID: |Original token count: |Duration: |aborted by user after "
    r"|\"(?:wall_time_seconds|duration_seconds|chunk_id|original_token_count|nickname)\": ?)(?:\"[^\"]*\"|[\w.]+)"
)
"""Each value of the wrapping that differs from run to run, after its label."""
SCRIPT_ERROR = "Script error:\n"
SESSION_LIST = "<command_sessions>"
"""How the message starts in which Codex lists its commands, whenever that list changes."""


@attrs.frozen
class Result:
    body: str = attrs.field(default="", repr=False)
    status: Status = "unknown"
    exit_code: int | None = None
    handle: str = ""
    """While it is running, the id of the session or the cell that a poll names."""
    is_wrapped: bool = True
    """False for a text that Codex has said nothing about, such as most other tools return."""

    @classmethod
    def exited(cls, body: str, code: int) -> "Result":
        return cls(body, "failed" if code else "ok", code)


def preamble_length(text: str) -> int:
    """How much of an output's start is Codex's: its chunk id, time and exit code, which differ from run to run."""
    return match.end() if (match := _PREAMBLE(text, _echo_length(text))) else 0


def is_refusal(text: str) -> bool:
    return bool(_REFUSAL(text))


def results_of(output: Item) -> list[Result]:
    """The result of a call that is no script. The API's own shell tool gives one for each of its commands."""
    data = output.json()
    parts = map(as_object, as_list(data.get("output")))
    if outcomes := [part for part in parts if part.keys() & {"outcome", "stdout"}]:
        return [_outcome(part) for part in outcomes]
    if is_unknown_output(output) and data.get("status") in ("completed", "failed"):
        return [Result(output.text, "ok" if data["status"] == "completed" else "failed")]
    return [unwrapped(output.text)]


def script_result(output: Item) -> tuple[Result, list[str]]:
    """How a script stands, and each thing that it has printed since it was last heard of."""
    first, *printed = content_texts(output.json().get("output")) or [""]
    result = unwrapped(first, may_be_json=False)
    return result, [text for text in (result.body, *printed) if text]


def handles_in(output: Item) -> list[str]:
    """The id of each command or script that an output says is still running."""
    if b"running with" not in output.raw and b"session_id" not in output.raw:
        return []
    state, printed = script_result(output)
    return [result.handle for result in (state, *printed_results(printed, Script())) if result.handle]


def body_of(output: Item) -> str:
    """All of an output's text, without Codex's wrapping."""
    texts = [output.text] if is_unknown_output(output) else content_texts(output.json().get("output"))
    bodies = (unwrapped(text).body for text in texts)
    return "\n".join(body.removesuffix("\n") for body in bodies if body)


def unwrapped(text: str, *, may_be_json: bool = True) -> Result:
    if length := preamble_length(text):
        preamble, body = text[_echo_length(text) : length], text[length:]
        if code := _EXIT_CODE(preamble):
            return Result.exited(body, int(code[1]))
        if running := _RUNNING(preamble):
            return Result(body, "running", handle=running[1])
        if preamble.startswith("Script"):
            return Result(body, _SCRIPT_STATES.get(preamble.partition("\n")[0], "unknown"))
        # A patch that Codex takes out of a command is wrapped twice. No process ran, so none could have printed this.
        if preamble.startswith("Wall time: 0.0000 ") and body.startswith("Exit code: "):
            return _patch_result(body)
        return Result(body, is_wrapped=False)
    if may_be_json and text.startswith("{") and (result := _from_json(jsontext.peek(text.encode(errors="replace")))):
        return result
    if _REFUSAL(text):
        return Result(text, "failed")
    return Result(text, is_wrapped=bool(_ABORTED(text)))


def printed_results(printed: Sequence[str], script: Script) -> list[Result]:
    """The results that a script has printed: whole, in an object of its own, or as an exit code after a label."""
    labels = "|".join(map(re.escape, script.code_labels))
    results: list[Result] = []
    for text in printed:
        if found := list(_objects_in(_TRUNCATED.sub("", text), script.code_keys)):
            results += found
        elif not script.prints_outputs and (whole := unwrapped(text)).exit_code is not None:
            results.append(whole)
        elif labels:
            results += [Result.exited(text, int(code)) for code in re.findall(rf"(?:{labels})(-?\d{{1,10}})\b", text)]
    return results


def _echo_length(text: str) -> int:
    return match.end() if (match := _ECHO(text)) else 0


def _objects_in(text: str, code_keys: Collection[str]) -> Iterator[Result]:
    if not (text.startswith(("{", "[")) and (code_keys or '"wall_time_seconds"' in text)):
        return
    try:
        pending = [jsontext.loads(text.encode(errors="replace"))]
    except jsontext.Malformed:
        return
    while pending:
        fields = as_object(value := pending.pop())
        if result := _from_json(fields):
            yield result
        elif codes := [code for key, code in fields.items() if key in code_keys and isinstance(code, int)]:
            yield from (Result.exited(as_text(fields.get("output")) if len(codes) == 1 else "", code) for code in codes)
        else:
            pending += reversed(as_list(value) or list(fields.values()))


def _from_json(fields: dict[str, object]) -> Result | None:
    facts, body = as_object(fields.get("metadata")) | fields, fields.get("output")
    if not (isinstance(body, str) and facts.keys() & {"wall_time_seconds", "duration_seconds"}):
        return None
    if isinstance(code := facts.get("exit_code"), int):
        return Result.exited(body, code)
    if "session_id" in facts:
        return Result(body, "running", handle=str(facts["session_id"]))
    return _patch_result(body) if "chunk_id" not in facts else Result(body)


def _patch_result(text: str) -> Result:
    length = preamble_length(text)
    code = _EXIT_CODE(text[:length])
    return Result.exited(text[length:], int(code[1])) if code else Result(text)


def _outcome(part: dict[str, object]) -> Result:
    body = as_text(part.get("stdout")) + as_text(part.get("stderr"))
    code = as_object(part.get("outcome")).get("exit_code")
    if isinstance(code, int):
        return Result.exited(body, code)
    return Result(body, "failed" if "outcome" in part else "unknown")  # an outcome with no code is a time-out


def sessions_listed(text: str) -> dict[str, bool]:
    """Read Codex's list of the commands that a poll can still ask about: each id, and whether it has exited."""
    sessions, has_exited = {}, False
    for word in re.findall(r"running|exited|\d+", text):
        if word.isdigit():
            sessions[word] = has_exited
        else:
            has_exited = word == "exited"
    return sessions
