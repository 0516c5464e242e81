import shutil
import sys
from pathlib import Path

import click

from mitmcodex.cli import output, reading
from mitmcodex.protocol.text import printable
from mitmcodex.story import text
from mitmcodex.story.building import Story
from mitmcodex.story.summary import changed_files

_PIPE_WIDTH = 300


@click.command()
@click.argument("file", type=reading.FILE)
@click.option("--failed", is_flag=True, help="Only the actions that failed.")
@click.option("--file", "path", metavar="PATH", help="Only those that change this file, or one in this folder.")
@click.option("--changes", is_flag=True, help="Print the diffs, by file.")
@click.option("--markdown", is_flag=True, help="Print a short summary to paste into a bug report.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each action.")
def actions(file: Path, failed: bool, path: str | None, changes: bool, markdown: bool, as_json: bool) -> None:
    """Tell what Codex did: each command with its ending, and each file that it changed.

    A line starts with the number of its turn, which `show` takes.
    """
    if markdown and (as_json or changes):
        raise click.UsageError("--markdown is a summary of its own. Leave out --json and --changes.")
    with reading.numbered(file, with_names=True) as numbered:
        deeds = Story.of(numbered).deeds
        if failed:
            deeds = [deed for deed in deeds if deed.action.status == "failed"]
        if path:
            deeds = [narrowed for deed in deeds if (narrowed := deed.only(path)).changes]
        if changes:
            deeds = [deed for deed in deeds if deed.possible_changes]
        if as_json:
            output.print_json_list(text.as_json(deed, with_changes=changes) for deed in deeds)
        elif not deeds:
            what = "failed action" if failed else "changed file" if changes else "action"
            click.echo(printable(f"{file} has no {what}{f' for {path}' if path else ''}."), err=True)
        elif markdown or changes:
            click.echo("\n".join(text.markdown(deeds) if markdown else text.diffs(changed_files(deeds))).rstrip())
        else:
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH
            click.echo("\n".join(text.prompt_by_prompt(deeds, width)))
