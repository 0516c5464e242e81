"""`mitmcodex lint`: history faults in a capture."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
import click

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.cli import output, reading
from mitmcodex.lint import findings as checks
from mitmcodex.protocol.text import counted


@click.command()
@click.argument("file", type=reading.FILE)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as a JSON list.")
def lint(file: Path, as_json: bool) -> None:
    """Find history faults in a capture.

    FILE may also be a flow file made without mitmcodex. The exit status is 0 if it is clean, 1 with findings,
    and 2 if it is damaged.
    """
    checked = partial = 0

    def counting(turns: Iterable[CapturedTurn]) -> Iterator[CapturedTurn]:
        nonlocal checked, partial
        for turn in turns:
            if turn.meta.kind == "turn" and not turn.meta.prewarm:
                checked += 1
                partial += not turn.meta.complete
            yield turn

    with reading.records_in(file) as turns:
        findings = list(checks.lint(counting(turns)))
        if as_json:
            output.print_json([attrs.asdict(finding) for finding in findings])
        else:
            for finding in findings:
                click.echo(finding)
            click.echo(f"Turns checked: {checked}. Findings: {len(findings) or 'none'}.")
        if partial:
            click.echo(
                f"The capture lacks the history of {counted(partial, 'turn')}, so faults may be missed.", err=True
            )
    raise SystemExit(1 if findings else 0)
