"""`mitmcodex demo`: one conversation through the real mitmdump, offline."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import click

from mitmcodex.actions.labels import commands_in
from mitmcodex.actions.outputs import body_of
from mitmcodex.captures import saving
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.catalog.listing import Listed
from mitmcodex.cli import output, report
from mitmcodex.cli.gathering import Gathered
from mitmcodex.cli.output import OUT
from mitmcodex.mitm.files import flowfile
from mitmcodex.protocol.items import Item, is_injected
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import one_line
from mitmcodex.testing import Codex, FakeBackend, Proxy, ProxyError, Received, ScriptedClient, find_codex

QUESTION, FOLLOW_UP = "Run echo hello", "What did it print?"


@click.command()
@click.option("--client", type=click.Choice(["auto", "codex", "scripted"]), default="auto", help="Who asks.")
@click.option("-w", "--write", type=OUT, help="Keep a flow file here.")
@click.option("-o", "--report", "page", type=OUT, help="Write the report here, and not to a new temporary folder.")
def demo(client: str, write: Path | None, page: Path | None) -> None:
    """Hold a conversation offline, check that the model saw all of it, and write its report."""
    if write:
        output.check_output(write, saving.FLOWS)
    if page:
        output.check_output(page, saving.REPORT, filter(None, [write]))
    binary = None if client == "scripted" else find_codex()
    if client == "codex" and binary is None:
        raise click.ClickException("Codex is not installed. Put it on PATH, or use --client scripted.")
    click.echo(f"Client:  real Codex ({binary})" if binary else "Client:  the scripted client, in place of real Codex")
    click.echo("Proxy:   the real mitmdump, with two accounts, of which 'personal' runs out after one turn")
    click.echo("Backend: a strict fake on loopback\n")
    with tempfile.TemporaryDirectory(prefix="mitmcodex-demo-") as folder, FakeBackend() as backend:
        capture = Path(folder, "demo.mitm")
        try:
            with Proxy(backend, arguments=["-w", capture]) as proxy:
                proxy.add_account(backend.account("personal", turns_left=1), priority=1)
                proxy.add_account(backend.account("work"))
                retries = _with_codex(proxy, backend) if binary else _with_script(proxy)
        except (ProxyError, OSError, RuntimeError) as error:
            hint = "\nIf this Codex is too old, try --client scripted." if binary else ""
            raise click.ClickException(f"{error}{hint}") from None
        turns = [turn for turn in flowfile.read(capture) if turn.meta.kind == "turn" and not turn.meta.prewarm]
        _show(turns, backend)
        click.echo("\nmitmdump printed:")
        click.echo("\n".join(f"  {line}" for line in proxy.output.splitlines() if " | turn " in line) + "\n")
        checks = _checks(turns, backend, retries, capture.read_bytes() + proxy.output.encode())
        if write:
            with output.saving(write, saving.FLOWS, private=True) as file:
                file.write(capture.read_bytes())
        page = page or Path(tempfile.mkdtemp(prefix="mitmcodex-report-"), "demo.html")
        report.write(Gathered([Listed.of(str(capture), (write or capture).name, capture)]), page)
    for claim, holds in checks.items():
        click.echo(f"{'ok    ' if holds else 'FAILED'} {claim}")
    click.echo(f"\nIts report, for a browser: {page.resolve().as_uri()}")
    raise SystemExit(0 if all(checks.values()) else 1)


def _with_codex(proxy: Proxy, backend: FakeBackend) -> int:
    with Codex(proxy.base_url, backend, backend.account("codex-own")) as codex:
        codex.ask(QUESTION)
        codex.ask(FOLLOW_UP)
        return codex.retries


def _with_script(proxy: Proxy) -> int:
    with ScriptedClient(proxy.base_url) as client:
        client.create([], generate=False)
        for call in client.ask(QUESTION).items[-1:]:
            client.create([client.tool_output(call, "hello\n")])
        client.ask(FOLLOW_UP)
    return 0


def _show(turns: list[CapturedTurn], backend: FakeBackend) -> None:
    table = output.table("turn", "the client sent", "the model saw", "account", show_lines=True)
    for turn, seen in zip(turns, _answered(backend), strict=False):
        sent = Request.parse(Route(), {}, turn.frame).items
        accounts = (f"{a.account} ({a.status})" if a.code else a.account or "" for a in turn.meta.attempts)
        table.add_row(str(turn.meta.number), _listing(sent), _listing(map(Item.of, seen.items)), "\n".join(accounts))
    output.console().print(table)


def _listing(items: Iterable[Item]) -> str:
    lines, background = [], 0
    for item in items:
        if is_injected(item):
            background += 1
        else:
            text = body_of(item) if item.is_tool_output else "; ".join(commands_in(item)) or item.text
            lines.append(f"{_label(item)}: {one_line(text, 26) or '(sealed)'}")
    return "\n".join([f"({background} instruction items)"] * bool(background) + lines)


def _label(item: Item) -> str:
    return "call" if item.is_tool_call else "output" if item.is_tool_output else item.role or item.type


def _answered(backend: FakeBackend) -> list[Received]:
    return [seen for seen in backend.turns if seen.status == 200]


def _checks(turns: list[CapturedTurn], backend: FakeBackend, retries: int, written: bytes) -> dict[str, bool]:
    answered = _answered(backend)
    last = iter(answered[-1].texts if answered else [])
    story = (QUESTION, "echo hello", "hello", "It printed: hello", FOLLOW_UP)
    secrets = [secret.encode() for account in backend.accounts for secret in account.issued]
    return {
        "the model saw the question, the call, its output, the answer and the follow-up, in order": all(
            any(part in text for text in last) for part in story
        ),
        "the client sent only deltas, on one socket, with no retry": retries == 0
        and len({turn.meta.socket for turn in turns}) == 1
        and all(turn.meta.incremental for turn in turns[1:]),
        "the backend got one whole HTTPS request for each turn, and found no fault": len(answered) == len(turns) == 3
        and not backend.rejections,
        "the conversation moved to 'work' when 'personal' ran out": [seen.account for seen in answered]
        == ["personal", "work", "work"],
        "no token is in the capture or the log": not any(secret in written for secret in secrets),
    }
