"""`mitmcodex status`. The one-line form is run every few seconds, so all that it does without is imported late."""

import contextlib
import json
import time

import click

from mitmcodex.service import health, notices
from mitmcodex.service.health import Health

_WATCH_SECONDS = 2


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
@click.option("--line", is_flag=True, help="Print one short line, as for tmux's status bar.")
@click.option("--watch", is_flag=True, help="Print it anew every two seconds, until Ctrl-C.")
def status(as_json: bool, line: bool, watch: bool) -> None:
    """Say whether the proxy is on, what each conversation is doing, and how much quota is left.

    It asks no backend. The exit status is 1 unless the proxy is on and answers.
    """
    if as_json and line:
        raise click.UsageError("Give --json or --line, not both.")
    found = Health("off")
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            found = health.look() if line else health.look_closely()
            text = _line(found) if line else _page(found, as_json, is_one_of_many=watch)
            if watch and not as_json:
                click.clear()
            click.echo(text)
            if not (line or as_json):
                notices.note_shown(found.told)
            if not watch:
                break
            time.sleep(_WATCH_SECONDS)
    raise SystemExit(int(found.state != "on"))


def _page(found: Health, as_json: bool, is_one_of_many: bool) -> str:
    from mitmcodex.cli import status_page

    facts = status_page.facts(found)
    return json.dumps(facts, indent=None if is_one_of_many else 2) if as_json else status_page.text(facts)


def _line(found: Health) -> str:
    """Return a line with no captured text, since tmux would act on a `#[` in it."""
    if found.state != "on":
        return f"mitmcodex {found.state}: run `{found.mend}`"
    working = sum(each.state != "idle" for each in found.conversations)
    parts = ["mitmcodex on", f"{working} at work" if working else "idle"]
    if latest := next((each for each in found.conversations if each.quota), None):
        windows = (f"{window.title} {window.used_percent:.0f}%" for window in latest.quota)
        parts.append(" ".join(filter(None, [latest.account, *windows])))
    if denied := sum(bool(each.observed_denial) for each in found.conversations):
        parts.append(f"{denied} would be denied")
    if new := sum(not each.is_parting for each in notices.unseen(found.told)):
        parts.append(f"{new} new notice{'s' * (new > 1)}")
    if found.mend:
        parts.append(f"run `{found.mend}`")
    return " | ".join(parts)
