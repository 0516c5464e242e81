"""What Codex notes in its rollout when a command or a patch ends. The model may never be told as much."""

from collections.abc import Iterable, Mapping

import attrs

from mitmcodex.actions.calls import command_text
from mitmcodex.actions.outputs import Result
from mitmcodex.actions.patches import BEGIN, END
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.jsontext import as_object, as_text

_COMMANDS, _PATCHES = ("CommandExecution", "exec_command_end"), ("FileChange", "patch_apply_end")
KINDS = (*_COMMANDS, *_PATCHES)


@attrs.frozen
class Execution:
    call_id: str
    """Inside a script, Codex makes up one that no item has."""
    is_patch: bool
    source: str = attrs.field(repr=False)
    """The command, or a patch that makes the same changes."""
    result: Result
    session: str = ""

    @classmethod
    def of(cls, event: Mapping[str, object]) -> "Execution | None":
        """Read the payload of an `event_msg` line. Returns None for one of another kind."""
        fields = as_object(event.get("item")) or event
        call_id = as_text(fields.get("call_id")) or as_text(fields.get("id"))
        output = as_text(fields.get("aggregated_output")) or as_text(fields.get("stdout")) + as_text(
            fields.get("stderr")
        )
        if fields.get("type") in _COMMANDS and isinstance(code := fields.get("exit_code"), int):
            command, session = command_text(fields.get("command")), str(fields.get("process_id") or "")
            return cls(call_id, False, command, Result.exited(output, code), session)
        if fields.get("type") in _PATCHES:
            is_applied = fields.get("success", fields.get("status") == "completed")
            sections = (_section(path, as_object(change)) for path, change in as_object(fields.get("changes")).items())
            return cls(
                call_id, True, "\n".join([BEGIN, *sections, END]), Result(output, "ok" if is_applied else "failed")
            )
        return None


def _section(path: str, change: Mapping[str, object]) -> str:
    if change.get("type") == "add":
        return "\n".join(
            [f"*** Add File: {path}", *(f"+{line}" for line in as_text(change.get("content")).splitlines())]
        )
    if change.get("type") == "delete":
        return f"*** Delete File: {path}"
    move = f"*** Move to: {target}\n" if (target := as_text(change.get("move_path"))) else ""
    return f"*** Update File: {path}\n{move}{as_text(change.get('unified_diff'))}"


def read(notes: Iterable[bytes]) -> list[Execution]:
    """Decode a rollout's notes, and leave out those that tell of no ending."""
    return [execution for note in notes if (execution := Execution.of(jsontext.peek(note)))]
