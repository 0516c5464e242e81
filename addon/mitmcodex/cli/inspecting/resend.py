import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import click

from mitmcodex.captures.guard_notes import is_guarded, without_guarded_text
from mitmcodex.captures.history import history_folder
from mitmcodex.captures.history_writer import HistoryWriter
from mitmcodex.captures.record import CapturedTurn, recorded_response
from mitmcodex.cli import output, reading
from mitmcodex.cli.inspecting import editor, show
from mitmcodex.display import answers, news, pages
from mitmcodex.display.form import BadForm, Form, with_setting
from mitmcodex.launch import set_options
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.route import BadConfig, CodexRoute
from mitmcodex.mitm import addon
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.mitm.serve.resend import GET_AN_ACCOUNT, facts_of, refusal, turn_for, unguarded
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.items import TOOL_LISTS
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import decode_saved, printable
from mitmcodex.service import beside, inheriting

_LEFT_OUT = "This turn has no tools. A cassette leaves them out, with Codex's base prompt, so the model now sees less."
_GUARDED = "A guard took text out of this thread when it ran. That text is left out now too."


@click.command()
@click.argument("file", type=reading.FILE)
@click.argument("n", type=reading.NUMBER)
@click.option("--model", "models", multiple=True, help="Ask this model. Repeat it to ask several.")
@click.option("--effort", help="Ask for this reasoning effort, such as low or high.")
@click.option("--edit", is_flag=True, help="First change the new items in $VISUAL or $EDITOR.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="An option, as for the proxy.")
@click.option("--any-upstream", is_flag=True, help="Ask the configured upstream, even if the turn went to another.")
@click.option("--json", "as_json", is_flag=True, help="Print a list: the turn as `show` does, then each new one.")
def resend(
    file: Path,
    n: int,
    models: Sequence[str],
    effort: str | None,
    edit: bool,
    settings: Sequence[str],
    any_upstream: bool,
    as_json: bool,
) -> None:
    """Ask turn #N again, through the plugins and the pool, and show the answers side by side.

    It spends quota, which the history counts. No tool is run, and FILE stays as it is. Exits 1 without an answer.
    """
    if "" in (effort, *models):
        raise click.UsageError("--model and --effort need a name.")
    first = show.named_turn(file, n)
    if first.meta.prewarm or first.request.opaque is not None:
        what = "is a prewarm, which asks nothing" if first.meta.prewarm else "has a request that cannot be read"
        raise output.BadInput(f"#{n} {what}. `mitmcodex turns` lists the others.")
    try:
        guarded = without_guarded_text(first.request, first.meta.thread)
        if guarded is not first.request or (first.from_rollout and is_guarded(first.meta.thread)):
            click.echo(_GUARDED, err=True)
            meta = attrs.evolve(first.meta, frame=None, thread_name="")  # a thread is named by its first prompt
            first = attrs.evolve(first, meta=meta, body=guarded)
    except Failure as failure:
        raise _refused(failure) from None
    settings = _with_those_of_the_service(settings)
    if first.from_rollout and not (any_upstream or any(each.startswith("codex_upstream=") for each in settings)):
        _refuse_if_codex_goes_elsewhere()
    if not (first.request.model or models):
        raise output.BadInput(f"#{n} names no model. Give one with --model.")
    if not (first.url or first.from_rollout or _has_tools(first.request)):
        click.echo(_LEFT_OUT, err=True)

    async def ask_all() -> list[CapturedTurn]:
        async with addon.without_proxy(settings, _tell) as outbound:
            if failure := refusal(outbound, attrs.evolve(first, url="") if any_upstream else first):
                raise _refused(failure)
            asked = with_setting(first.request, "effort", effort or "")
            asked, *_ = [with_setting(asked, "model", model) for model in models or [""]]  # checks every name
            with _editing(asked) if edit else contextlib.nullcontext(asked) as changed:
                is_edited = Form(changed).texts != Form(asked).texts
                requests = [changed, *(with_setting(changed, "model", model) for model in models[1:])]
                return await _ask_each(outbound, requests, first, is_edited)

    try:
        again = asyncio.run(ask_all())
    except addon.BadOption as error:
        raise output.BadInput(str(error)) from None
    except BadForm as error:
        raise output.BadInput(f"nothing was sent: {error}.") from None
    if as_json:
        output.print_json([show.turn_json(n, turn) for turn in (first, *again)])
    else:
        click.echo(f"{pages.title(first, n)}\n{news.News.of(first.meta, first.request.items).text}\n")
        click.echo(answers.side_by_side(first, again, shutil.get_terminal_size((160, 24)).columns))
    raise SystemExit(int(any(turn.meta.error_message or turn.meta.error_code for turn in again)))


def _with_those_of_the_service(settings: Sequence[str]) -> list[str]:
    """Return the `--set` values that treat a request as Codex's own are treated, and set the plugins' variables."""
    inherited = inheriting.for_codex(set_options.by_name(settings))
    if inherited.notice:
        _tell(inherited.notice)
    os.environ.update(inherited.variables)
    if found := inherited.variables.get("PYTHONPATH"):  # Python has read that variable already
        sys.path += found.split(os.pathsep)
    return [*inherited.specs, *settings]


def _refuse_if_codex_goes_elsewhere() -> None:
    """Refuse a rollout that may never have been shown to OpenAI. It does not say where its turns went."""
    try:
        urls = BaseUrls.of(route := CodexRoute(), is_codex=True)
        if urls.codex in (behind := beside.gateways()):
            other = behind[urls.codex] or route.provider
        else:
            other = urls.codex if urls.codex and urls.is_gateway(urls.codex) else route.provider
    except BadConfig as error:
        raise output.BadInput(f"nothing was sent: {error} Or give --any-upstream.") from None
    if other != "openai":
        advice = "Give --set codex_upstream=URL for that server, or --any-upstream to ask OpenAI."
        raise output.BadInput(f"nothing was sent: Codex is set up for {other}, not for OpenAI. {advice}")


def _tell(line: str) -> None:
    click.echo(printable(line), err=True)


def _refused(failure: Failure) -> output.BadInput:
    return output.BadInput(failure.message.removeprefix("mitmcodex: "))


def _has_tools(request: Request) -> bool:
    return bool(request.get("tools")) or any(item.type in TOOL_LISTS for item in request.items)


def _found_no_account(turn: CapturedTurn) -> bool:
    meta = turn.meta
    is_plugins = any(verdict.action == "error" and verdict.enforced for verdict in meta.verdicts)
    return meta.outcome == "failed" and not (meta.attempts or is_plugins)


async def _ask_each(
    outbound: Outbound, requests: Sequence[Request], first: CapturedTurn, edited: bool
) -> list[CapturedTurn]:
    if not edited and (failure := unguarded(outbound, first.meta)):
        raise _refused(failure)
    again = []
    with contextlib.closing(HistoryWriter(history_folder(), _tell)) as history:
        for request in requests:
            again.append(turn := await _ask(outbound, request, first, edited))
            if outbound.https and outbound.settings.keeps_history and turn.meta.attempts:
                _keep(turn, history)
    if outbound.https and all(map(_found_no_account, again)):
        reason = again[0].meta.error_message.removeprefix("mitmcodex: ")
        raise output.BadInput(f"nothing was sent: {reason} {GET_AN_ACCOUNT}")
    return again


def _keep(turn: CapturedTurn, history: HistoryWriter) -> None:
    """Add a turn that was sent to the history, where `usage` finds what it cost."""
    try:
        history.write(turn)
    except OSError as error:
        _tell(f"Warning: cannot write the history in {history.folder}: {error.strerror}. `usage` will lack this turn.")


async def _ask(outbound: Outbound, request: Request, first: CapturedTurn, edited: bool) -> CapturedTurn:
    _tell(f"Asking {request.model} ...")
    turn = turn_for(request, first)
    await outbound.pipeline.run(turn, Credentials(is_api_key=request.route.on_api_path), CancelScope(), None, None)
    status, _, body = recorded_response(turn)
    return CapturedTurn(
        meta=facts_of(turn, first.meta, edited=edited),
        started_at=turn.started_at,
        method=first.method,
        headers=turn.sent.headers,
        body=turn.kept.sent,
        status=status,
        response_body=body,
        resent=True,
    )


@contextlib.contextmanager
def _editing(request: Request) -> Iterator[Request]:
    """Yield the request as the user edits it. After any error the form stays on disk, so that no work is lost."""
    form = Form(request)
    with tempfile.NamedTemporaryFile("wb", prefix="mitmcodex-", suffix=".txt", delete=False) as file:
        file.write(form.text().encode())
    path = Path(file.name)
    try:
        with _stdout_on_stderr():
            editor.edit(file.name)
        filled = form.filled(decode_saved(path.read_bytes()))
    except (BadForm, UnicodeDecodeError) as error:
        reason = error if isinstance(error, BadForm) else "the form is not UTF-8"
        raise BadForm(f"{reason}. Your text is in {path}") from None
    except (OSError, ValueError, click.ClickException) as error:
        raise BadForm(f"the editor failed ({error}). Set EDITOR to another. The form is in {path}") from None
    try:
        yield filled
    except output.BadInput as error:
        raise output.BadInput(f"{error.message} Your text is in {path}") from None
    path.unlink()


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Let an editor draw on the terminal while stdout is a pipe for the result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
