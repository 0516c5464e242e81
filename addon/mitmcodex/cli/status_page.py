"""The whole of `mitmcodex status`: its facts as plain values, and those as text."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from mitmcodex.accounts import status
from mitmcodex.accounts.store import Store, StoreError, default_path
from mitmcodex.captures import history
from mitmcodex.cli import output
from mitmcodex.display.news import short_thread
from mitmcodex.protocol.text import counted, printable
from mitmcodex.service import files, notices
from mitmcodex.service.health import Health

type Facts = dict[str, Any]

_OWN_LOGIN = "Codex's own login"


def facts(found: Health) -> Facts:
    """Return the object that `--json` prints. It names the options, but their values may be secret."""
    known, report = found.settings, found.report
    said = [each.text for each in report.notices if not each.text.startswith(history.KEEPS)] if report else []
    said += [each.line for each in notices.unseen_or_recent(found.told)]
    accounts = []
    try:
        if default_path().exists():
            with Store(default_path(), read_only=True) as store:
                accounts = [status.status_of(account, time.time()) for account in store.accounts()]
    except StoreError as error:
        said.append(str(error))
    return {
        "on": found.state == "on",
        "state": found.state,
        "problem": found.problem or None,
        "mend": found.mend or None,
        "url": known and known.url,
        "pid": report and report.pid,
        "restarts": report.restarts if report else 0,
        "manager": known and known.manager,
        "options": known.option_names if known else [],
        "gateway": known and known.gateway,
        "log": known and str(files.log_path()),
        "notices": said,
        "conversations": msgspec.to_builtins(found.conversations),
        "accounts": accounts,
    }


def text(shown: Facts) -> str:
    parts = (_heading(shown), _conversations(shown), _quota(shown), iter(shown["notices"]))
    return printable("\n\n".join(filter(None, map("\n".join, parts))))


def _heading(shown: Facts) -> Iterator[str]:
    if not shown["on"]:
        yield "mitmcodex is off." if shown["state"] == "off" else "mitmcodex is not on."
    else:
        yield f"mitmcodex is on at {shown['url']}."
        if shown["manager"] == "none":
            yield "It runs detached, and will not survive a reboot."
        if shown["restarts"]:
            yield f"It has been restarted {counted(shown['restarts'], 'time')}. See {shown['log']}."
    if shown["problem"]:
        yield shown["problem"]
    if shown["mend"]:
        yield f"Run `{shown['mend']}`."


def _conversations(shown: Facts) -> Iterator[str]:
    if shown["on"] and not shown["conversations"]:
        yield "No conversation is at work."
    for each in shown["conversations"]:
        context = "" if each["context_tokens"] is None else f"{each['context_tokens']:,} tokens of context"
        about = (each["project"], each["account"] or _OWN_LOGIN, each["model"], context)
        yield f"{short_thread(each['id'])}  {each['name'] or '(no name)'}"
        yield f"          {' | '.join(filter(None, about))}"
        yield f"          {'running ' * (each['state'] == 'acting')}{each['action']}, for {_age(each['since'])}"
        if each["observed_denial"]:
            yield f"          would be denied by {each['observed_denial']}"


def _quota(shown: Facts) -> Iterator[str]:
    rows = [
        (account["name"], account["detail"], [window for limit in account["limits"] for window in limit["windows"]])
        for account in shown["accounts"]
    ]
    if own := next((each["quota"] for each in shown["conversations"] if each["quota"] and not each["account"]), None):
        rows.append((_OWN_LOGIN, "", own))
    width = max((len(window["title"]) for *_, windows in rows for window in windows), default=0)
    for name, detail, windows in rows:
        yield f"{name} {detail}".strip()
        for window in windows:
            used, reset = window["used_percent"], window["reset_at"]
            resets = f"  resets {status.local_time(reset)}" if reset else ""
            yield f"  {window['title']:>{width}} {output.bar(used / 100, 20)} {used:3.0f}%{resets}"


def _age(since: float) -> str:
    seconds = max(0, int(time.time() - since))
    return f"{seconds} s" if seconds < 120 else f"{seconds // 60} min"
