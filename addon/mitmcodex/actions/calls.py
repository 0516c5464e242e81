"""Turn a tool call into the actions that it asks for, in each of the shapes that Codex has had."""

import posixpath
import shlex
from collections.abc import Mapping, Sequence

import attrs

from mitmcodex.actions import scripts, shell
from mitmcodex.actions.action import COMPUTED_FOLDER, Action
from mitmcodex.actions.patches import BEGIN
from mitmcodex.actions.programs import PATCHERS
from mitmcodex.actions.scripts import Computed, NestedCall, Script
from mitmcodex.actions.starting import script_index
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, tool_of
from mitmcodex.protocol.jsontext import as_list, as_object, as_text

SCRIPT_TOOL = "exec"
_SHELL_TOOLS = frozenset(
    {"exec", "exec_command", "shell", "shell_command", "local_shell", "container.exec", "unified_exec"}
)
_FILE_OPERATIONS = {"create_file": "Add", "update_file": "Update", "delete_file": "Delete"}


@attrs.frozen
class Step:
    """One use of one tool, which gets one result: a call, or a call inside a script."""

    actions: tuple[Action, ...] = ()
    """A command that also gives a patch has two. The result is that of the last."""
    session: str = ""
    """For a poll, the running command that it asks about."""
    typed: str = ""
    """What a poll types into that command."""
    nested: NestedCall | None = None

    @property
    def has_exit_code(self) -> bool:
        """Whether a script gets a result for it that holds an exit code."""
        return self.nested is not None and self.nested.tool in (*_SHELL_TOOLS, "write_stdin")


@attrs.frozen
class Call:
    steps: tuple[Step, ...] = ()
    script: Script | None = None
    cell: str = ""
    """For a `wait`, the running script that it asks about."""

    @property
    def actions(self) -> tuple[Action, ...]:
        return tuple(action for step in self.steps for action in step.actions)


def read(item: Item) -> Call:
    """What a tool call asks for. A poll asks for no action."""
    namespace = as_text(item.json().get("namespace")) if b'"namespace"' in item.raw else ""
    return read_parts(tool_of(item), item.text, item.call_id, namespace)


def read_parts(name: str, text: str, call_id: str = "", namespace: str = "") -> Call:
    """The same for a tool's name and its arguments."""
    tool = name if namespace in ("", "functions") else f"{namespace}.{name}"
    arguments = jsontext.peek(text.encode(errors="replace")) if text.lstrip().startswith("{") else {}
    if tool == SCRIPT_TOOL and not arguments:
        return _script(text, call_id)
    if tool == "wait" and "cell_id" in arguments:
        return Call(cell=str(arguments["cell_id"]))
    base = Action("tool", text, tool, call_id=call_id)
    if commands := as_list(arguments.get("commands")) if tool in _SHELL_TOOLS else []:
        return Call(tuple(_step(base, {"command": command}) for command in commands))
    return Call((_step(base, arguments or text),))


def to_judge(call: Call) -> tuple[Action, ...]:
    """The actions for a policy. Text that a poll types counts as a command, since a shell may be reading it."""
    typed = (step for step in call.steps if step.typed.strip("\x03\x04\r\n\t "))
    commands = (Action("command", step.typed, "write_stdin", is_computed=step.typed == "…") for step in typed)
    return (*call.actions, *commands)


def command_text(command: object) -> str:
    """A command as a user would type it. Of `["bash", "-lc", SCRIPT]`, that is the script."""
    if not isinstance(command, list):
        return as_text(command)
    words = list(map(str, command))
    return words[-1] if script_index(words) == len(words) - 1 else shlex.join(words)


def _script(source: str, call_id: str) -> Call:
    script = scripts.read(source)
    steps = [
        attrs.evolve(_step(Action("tool", call.source, call.tool, call_id=call_id), call.argument), nested=call)
        for call in script.calls
    ]
    if not (script.is_whole and steps):
        steps.append(Step((Action("tool", source, is_computed=not script.is_whole, call_id=call_id),)))
    return Call(tuple(steps), script)


def _step(base: Action, argument: object) -> Step:
    """`base` is the call as that of an unknown tool."""
    fields = as_object(argument)
    if base.tool == "write_stdin" and (fields or isinstance(argument, Computed)):
        typed = fields.get("chars", "") if fields else argument
        return Step(session=str(fields.get("session_id")), typed="…" if isinstance(typed, Computed) else as_text(typed))
    if base.tool in PATCHERS:
        return Step((_patch(base, fields.get("input") or fields.get("patch") or _operation(fields) or argument),))
    if base.tool not in _SHELL_TOOLS:
        return Step((base,))
    command = fields.get("cmd") or fields.get("command") or fields.get("input") if fields else argument
    folder = fields.get("workdir") or fields.get("working_directory")
    base = attrs.evolve(
        base,
        folder=as_text(folder)[: shell.LONGEST_FOLDER] or (COMPUTED_FOLDER if isinstance(folder, Computed) else ""),
    )
    if isinstance(command, Computed):
        return Step((attrs.evolve(base, kind="command", source=command.source, is_computed=True),))
    if not (fields and command_text(command)):
        return Step((attrs.evolve(base, is_computed=True),))
    return Step(tuple(of_command(base, command)))


def of_command(base: Action, command: object) -> Sequence[Action]:
    """The actions of a shell command: the patches that it gives, and itself unless that is all that it does."""
    if isinstance(command, list) and len(command) == 2 and str(command[0]) in PATCHERS:
        return [_patch(base, command[1])]
    action = attrs.evolve(base, kind="command", source=command_text(command), is_computed=False)
    if BEGIN not in action.source:  # so that most commands need no parser
        return [action]
    parsed = shell.read(action.source)
    patches = [_patch(attrs.evolve(base, folder=_joined(base.folder, folder)), text) for folder, text in parsed.patches]
    return patches if parsed.only_patches else [*patches, action]


def _patch(base: Action, patch: object) -> Action:
    if isinstance(patch, Computed):
        return attrs.evolve(base, kind="patch", source=patch.source, is_computed=True)
    return attrs.evolve(base, kind="patch", source=as_text(patch), is_computed=False)


def _operation(fields: Mapping[str, object]) -> str:
    """The API's own patch tool names one file, and gives its diff."""
    verb = _FILE_OPERATIONS.get(as_text(fields.get("type")))
    return f"*** {verb} File: {as_text(fields.get('path'))}\n{as_text(fields.get('diff'))}" if verb else ""


def _joined(folder: str, inner: str) -> str:
    return posixpath.join(folder, inner) if inner else folder
