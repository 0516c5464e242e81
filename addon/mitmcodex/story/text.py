"""A story as lines for a terminal, as Markdown, and as JSON. Captured text stays text in each."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import click

from mitmcodex.actions.patches import FileChange
from mitmcodex.actions.signs import telling_line
from mitmcodex.captures.threads import MAIN, excerpt
from mitmcodex.protocol.text import counted, one_line, printable, without_colours
from mitmcodex.story.building import Deed, Prompt
from mitmcodex.story.summary import ChangedFile, by_prompt, changed_files, line_counts, runs, sameness

_COLOURS = {"ok": "green", "failed": "red", "running": "yellow", "unknown": "yellow"}
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
DOUBTS = {True: "", None: "perhaps ", False: "not "}
"""What stands before a change, by whether it has happened."""
_INDENT = " " * 17
_MOST_IN_MARKDOWN, _PROMPTS_IN_MARKDOWN = 12, 4


def as_json(deed: Deed, *, with_changes: bool = False) -> dict[str, Any]:
    action, changes = (
        deed.action,
        {"changes": [_change_as_json(each, deed) for each in deed.changes]} if with_changes else {},
    )
    return {
        "n": deed.number,
        "thread": deed.prompt.thread.id,
        "kind": action.kind,
        "text": deed.text,
        "files": deed.files,
        "status": action.status,
        "exit_code": action.exit_code,
        **changes,
    }


def _change_as_json(change: FileChange, deed: Deed) -> dict[str, Any]:
    counts = {"added": change.added, "removed": change.removed}
    return {
        "path": change.path,
        "change": change.change,
        "moved_to": change.moved_to or None,
        "made": deed.action.has_made(change),
        **counts,
        "diff": change.diff,
    }


def prompt_by_prompt(deeds: Sequence[Deed], width: int) -> Iterator[str]:
    room = max(40, width - len(_INDENT))
    for prompt, own in by_prompt(deeds).items():
        yield click.style(one_line(_heading(prompt), width), bold=True)
        for run in runs(own):
            deed, action, count = run[0], run[0].action, f" ({len(run)} times)" * (len(run) > 1)
            ending = click.style(f"{action.ending:9}", fg=_COLOURS[action.status])
            text = (
                "apply_patch"
                if action.kind == "patch" and action.files
                else "$ " * (action.kind == "command") + deed.text
            )
            yield f"{f'#{deed.number}':>4}  {ending}  {one_line(text, room - len(count))}{count}"
            for change in deed.changes:
                yield _INDENT + "  " + one_line(_change_line(change, deed), 1000)
            if action.status == "failed" and (reason := reason_of(deed)):
                yield _INDENT + "  " + click.style(one_line(reason, room - 2), dim=True)
        yield ""
    yield totals(deeds, files := changed_files(deeds))
    for file in files:
        yield f"{line_counts(file.added, file.removed):>13}  {one_line(f'{file.path} ({file.state})', 1000)}"


def diffs(files: Sequence[ChangedFile]) -> Iterator[str]:
    for file in files:
        title = f"{file.path} ({file.state}) {line_counts(file.added, file.removed)}"
        yield click.style(one_line(title, 1000), bold=True)
        for deed, change in file.changes:
            by = f": {_change_line(change, deed)}".rstrip() + f", by $ {deed.text}" * (deed.action.kind == "command")
            yield click.style(one_line(f"#{deed.number}{by}", 200), dim=True)
            for line in printable(change.diff).split("\n") if change.diff else ():
                yield click.style(line, fg=_DIFF_COLOURS.get(line[:1]))
        yield ""


def totals(deeds: Sequence[Deed], files: Sequence[ChangedFile]) -> str:
    statuses = [deed.action.status for deed in deeds]
    endings = [f"{statuses.count(each):,} {each}" for each in ("failed", "running", "unknown") if each in statuses]
    lines = line_counts(sum(file.added for file in files), sum(file.removed for file in files))
    unsure = sum(not file.made for file in files)
    changed = f"{counted(len(files) - unsure, 'file')} changed{f' ({lines})' * bool(lines)}"
    changed += f", and perhaps {unsure:,} more" * bool(unsure)
    return f"{counted(len(deeds), 'action')}{': ' * bool(endings)}{', '.join(endings)}. {changed}."


def markdown(deeds: Sequence[Deed]) -> Iterator[str]:
    """Sum the story up for a bug report. All captured text is in code spans, with secrets hidden."""
    failures: dict[object, list[Deed]] = {}
    for deed in (deed for deed in deeds if deed.action.status == "failed"):
        failures.setdefault(sameness(deed), []).append(deed)
    files = changed_files(deeds)
    largest = sorted(files, key=lambda file: -file.added - file.removed)
    prompts = [_code(prompt.text) for prompt in by_prompt(deeds) if prompt.text]
    sections = {
        "The last prompts" if prompts[_PROMPTS_IN_MARKDOWN:] else "Prompts": prompts[-_PROMPTS_IN_MARKDOWN:],
        "Files changed": [
            f"{_code(f.path)} {f.state.partition(' from ')[0]} {line_counts(f.added, f.removed)}" for f in largest
        ],
        "Failed": [_failure(same) for same in failures.values()],
    }
    yield f"**What Codex did.** {totals(deeds, files)}"
    for title, lines in sections.items():
        if lines:
            yield from ("", f"**{title}**", "", *(f"- {line}".rstrip() for line in lines[:_MOST_IN_MARKDOWN]))
        if left_out := len(lines[_MOST_IN_MARKDOWN:]):
            yield f"- and {left_out:,} more"


def _failure(same: Sequence[Deed]) -> str:
    deed, times = same[0], f", {len(same)} times" * (len(same) > 1)
    reason = f": {_code(reason)}" if (reason := reason_of(deed)) else ""
    return f"{_code(deed.text)} (`#{deed.number}`, {deed.action.ending}{times}){reason}"


def _code(text: str) -> str:
    line = excerpt(text, 100)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _heading(prompt: Prompt) -> str:
    thread = prompt.thread
    who = (
        "" if thread.kind in ("", MAIN) else f"[{thread.kind} {thread.name if not prompt.text else ''}".rstrip() + "] "
    )
    return f"> {who}{prompt.text}"


def _change_line(change: FileChange, deed: Deed) -> str:
    what = f"moved {change.path} to {change.moved_to}" if change.moved_to else f"{change.change} {change.path}"
    return f"{DOUBTS[deed.action.has_made(change)]}{what} {line_counts(change.added, change.removed)}"


def reason_of(deed: Deed) -> str:
    """Return the line that best says why an action failed: a refusal's first, or a command's last complaint."""
    output = without_colours(deed.action.output)
    return output.strip().partition("\n")[0] if deed.action.exit_code is None else telling_line(output)
