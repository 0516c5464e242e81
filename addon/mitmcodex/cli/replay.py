"""`mitmcodex replay`: test the proxy and its plugins against captures."""

import asyncio
import contextlib
import textwrap
from collections.abc import Sequence
from pathlib import Path

import click

from mitmcodex.captures.record import CaptureError
from mitmcodex.captures.saving import BASELINE, JUNIT, is_private
from mitmcodex.cli import reading
from mitmcodex.cli.output import OUT, BadInput, check_output, saving
from mitmcodex.cli.paths import Files
from mitmcodex.launch import set_options
from mitmcodex.mitm.options import PLUGIN_NAMES, comma_separated
from mitmcodex.plugins.chain import Chain
from mitmcodex.plugins.loading import load_chain
from mitmcodex.plugins.settings import PluginConfigError
from mitmcodex.protocol.text import counted, printable
from mitmcodex.replay import junit
from mitmcodex.replay.baseline import Baseline
from mitmcodex.replay.judging import Case, Replay
from mitmcodex.replay.junit import Suite
from mitmcodex.replay.savings import Savings


@click.command()
@click.argument("files", cls=Files, nargs=-1, required=True, type=reading.FILE)
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help=f"One of {', '.join(PLUGIN_NAMES)}.")
@click.option("--baseline", type=OUT, help="The baseline of a single capture.  [default: FILE.baseline.json, if any]")
@click.option("--update", is_flag=True, help="Accept this run's results, and write them as the baseline.")
@click.option("--junit", "junit_file", type=OUT, help="Also write the results here, as JUnit XML.")
def replay(
    files: Sequence[Path], settings: Sequence[str], baseline: Path | None, update: bool, junit_file: Path | None
) -> None:
    """Run captures through the proxy and its plugins, offline, and show what is now different.

    Exits 0 if nothing is, 1 if something is, and 2 if a file cannot be read.
    """
    if baseline and len(files) > 1:
        raise click.UsageError("--baseline takes one capture. Without it, each FILE has its own FILE.baseline.json.")
    places = [baseline or Path(f"{file}.baseline.json") for file in files]
    if junit_file:
        check_output(junit_file, JUNIT, [*files, *places])
    for place in places if update else ():
        check_output(place, BASELINE, files)
    baselines, savings = [place if baseline or update or place.exists() else None for place in places], Savings()
    suites = [
        asyncio.run(_replay_file(file, settings, place, update, savings))
        for file, place in zip(files, baselines, strict=True)
    ]
    if savings.changed_turns:
        click.echo(savings.summary())
    if junit_file:
        with saving(junit_file, JUNIT, private=any(map(is_private, files))) as file:
            file.write(junit.report(suites))
    differs = not update and any(suite.failures for suite in suites)
    raise SystemExit(2 if any(suite.error for suite in suites) else int(differs))


async def _replay_file(
    path: Path, settings: Sequence[str], baseline: Path | None, update: bool, savings: Savings
) -> Suite:
    suite = Suite(printable(str(path)))
    plugins = _plugins(settings)  # new ones, so that no file's result leans on another
    async with contextlib.aclosing(plugins):
        try:
            accepted = Baseline.load(baseline) if baseline and not update else None
            run = Replay(plugins, accepted, Baseline() if update else None, savings)
            with reading.records_in(path, whole=update) as capture:  # a baseline must lack no turn
                async for case in run.cases(capture):
                    suite.cases.append(case)
                    _show(suite, case)
            if not run.turns:
                raise CaptureError(f"Cannot replay {suite.name}: it has only prewarms, and no turn.")
            click.echo(f"{suite.name}: {_summary(suite, run)}")
            if baseline and run.update is not None:
                with saving(baseline, BASELINE, private=is_private(path)) as file:
                    file.write(run.update.dump())
                click.echo(printable(f"Wrote {baseline}"), err=True)
        except (CaptureError, BadInput) as error:
            suite.error = str(error)
            click.echo(f"Error: {error}", err=True)
    return suite


def _show(suite: Suite, case: Case) -> None:
    lines = [f"{suite.name}: {case.name}: {finding}" for finding in case.findings]
    for text in filter(None, [*lines, textwrap.indent(case.diff, "    ")]):
        click.echo(text)


def _summary(suite: Suite, run: Replay) -> str:
    against = "the capture" if run.baseline is None else "the baseline"
    notes = [note for case in suite.cases for note in case.findings]
    found = counted(len(notes), "finding") if notes else "no findings"
    summary = f"{counted(run.turns, 'turn')} replayed against {against}, {found}"
    if run.unanswered:
        summary += f". {run.unanswered} of them failed or broke off when recorded"
    if run.unproven:
        summary += f". The history checks judged {run.unproven}, for which it holds no upstream request"
    if not run.plugins.slots and any(note.startswith("no longer") for note in notes):
        summary += ". No plugin ran: name them with --set codex_plugins=..."
    return summary


def _value(spec: str) -> str:
    name, _, value = spec.partition("=")
    if not value.strip():  # as from an unset shell variable, which must not switch a policy off
        raise click.UsageError(f"{name} is empty. Give a value, or leave the option out.")
    return value


def _plugins(settings: Sequence[str]) -> Chain:
    """Load the plugins that --set names. config.yaml is not read, so that a replay is the same on every machine."""
    specs = set_options.by_name(settings)
    for name in specs.keys() - PLUGIN_NAMES:
        raise click.UsageError(f"--set takes {', '.join(PLUGIN_NAMES)}; not {printable(name)}.")
    names, configs, urls, budget = ([_value(spec) for spec in specs.get(name, ())] for name in PLUGIN_NAMES)
    config = Path(configs[-1]).expanduser() if configs else None
    try:
        return load_chain(comma_separated(names), config, urls[-1] if urls else None, budget=budget, replaying=True)
    except PluginConfigError as error:
        raise BadInput(str(error)) from None
