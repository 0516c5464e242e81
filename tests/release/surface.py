"""List what mitmcodex offers, one line for each name, and pick the lines that its docs show. Those are its promises.

At a release, `python -m tests.release.surface > tests/release/surfaces/COMMIT.txt` pins them. Then check the Python
lines by hand: delete chance matches, and add the members of results that the docs use without naming their class.
A pinned line goes only with an upgrade step in the changelog.
"""

import contextlib
import inspect
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import attrs
import click

from mitmcodex import plugins, testing
from mitmcodex.cli.main import main
from mitmcodex.testing import pytest_plugin
from tests.support import ROOT, SCRIPT, mitmcodex, write_addon

CAPTURE = ROOT / "tests/release/frozen/format-1.mitm"
_LISTER = """
from mitmproxy import contentviews, ctx

def running():
    found = [f"command {c.signature_help()}" for name, c in ctx.master.commands.commands.items() if "codex." in name]
    found += [f"view {name}" for name in contentviews.registry if name.startswith("codex")]
    print("offers " + "\\n".join([*found, "that is all"]))
"""
_NAME = re.compile(r"[\w-]+")
_NO_NAME = re.compile(
    r"^(option|view|pytest fixture) |^command | (flow|chosen|->).*|:.*| (exists|is a|requires|repeats|at|=)\b.*"
    r"| = .*| takes( argument \d)?| VALUE"
)
"""The parts of a line that only describe its names."""
_PLAIN = (type(None), bool, int, float, str, tuple)


def python_api():
    for module in (plugins, testing):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    yield f"pytest fixture {pytest_plugin.codex_replay.name}"


def _described(name, thing):
    yield f"{name} {'is a coroutine' if inspect.iscoroutinefunction(thing) else 'exists'}"
    if callable(thing):
        with contextlib.suppress(ValueError):  # an exception has no signature of its own
            yield from _parameters(name, inspect.signature(thing))
    if inspect.isclass(thing):
        fields = [field.name for field in attrs.fields(thing)] if attrs.has(thing) else []
        for member in sorted({*fields, *dir(thing)} - set(dir(Exception))):
            if not member.startswith("_") or member in ("__enter__", "__exit__"):
                yield from _described(f"{name}.{member}", getattr(thing, member, None))


def _parameters(name, signature):
    yield f"{name} requires {[p.name for p in signature.parameters.values() if p.default is p.empty]}"
    for place, parameter in enumerate(signature.parameters.values()):
        where = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        default = f" = {parameter.default!r}" if isinstance(parameter.default, _PLAIN) else ""
        yield f"{name} takes {parameter.name}{where}{default}"


def commands(command=main, name="mitmcodex"):
    yield f"{name} exists"
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    yield from (f"{name} takes argument {place}" for place, _ in enumerate(arguments, 1))
    for option in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
        for flag in [*option.opts, *option.secondary_opts]:
            yield f"{name} {flag}{'' if option.is_flag else ' VALUE' * option.nargs}"
            yield from [f"{name} {flag} repeats"] * option.multiple
            yield from (f"{name} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from commands(command.get_command(context, child), f"{name} {child}")


def addon(folder):
    """Through `mitmdump -s addon/codex.py`, which is itself a promise."""
    mitmdump = [Path(sys.executable).with_name("mitmdump"), "-s", SCRIPT, "--set", f"confdir={folder}"]
    options = subprocess.check_output([*mitmdump, "--options"], text=True)
    for setting in re.findall(r"^codex_\w+:.*(?:\n- .*)*", options, re.MULTILINE):
        yield f"option {' '.join(setting.split())}"
    with testing.Proxy(arguments=write_addon(folder, _LISTER), script=SCRIPT) as proxy:
        yield from proxy.wait_for(r"(?s)offers (.*)\nthat is all")[1].splitlines()


def json_keys(folder):
    with contextlib.closing(sqlite3.connect(folder / "accounts.db")) as store:
        store.executescript(CAPTURE.with_name("store-format-1.sql").read_text(encoding="utf-8"))
    with contextlib.closing(sqlite3.connect(folder / "logs_2.sqlite")) as log, log:
        log.execute("CREATE TABLE logs (ts, level, target, feedback_log_body)")
        log.execute("INSERT INTO logs VALUES (0, 'WARN', 'codex_core::client', 'falling back to HTTP')")
    faulty = _denied_and_faulty(folder / "faulty.mitm")
    runs = [("turns", CAPTURE), ("turns", faulty), ("show", CAPTURE, 2), ("context", CAPTURE), ("lint", faulty)]
    runs += [("diff", CAPTURE, 3, 2), ("diff", faulty, 2), ("doctor",), ("accounts", "list")]
    runs += [("diff", CAPTURE, faulty), ("sessions", "--grep", "hello"), ("usage",), ("usage", "--by", "thread")]
    (folder / "history").mkdir()
    for kept in CAPTURE.parent.glob("28db6bd-history-*"):
        shutil.copy(kept, folder / "history" / kept.name.removeprefix("28db6bd-history-"))
    with mock.patch.dict(os.environ, MITMCODEX_HOME=str(folder), CODEX_HOME=str(folder)):
        for run in runs:
            yield from _keys(f"mitmcodex {run[0]} --json ", json.loads(mitmcodex(*run, "--json").stdout))


def _denied_and_faulty(path):
    """The frozen capture has no verdict, error, changed field or finding."""
    options = {"codex_plugins": "leak-guard"}
    with (
        testing.FakeBackend() as backend,
        testing.Proxy(backend, options, arguments=["-w", path]) as proxy,
        testing.ScriptedClient(proxy.base_url, backend.account("me").headers) as client,
    ):
        client.ask("hi")
        client.create([client.tool_output({"type": "function_call", "call_id": "lost"}, "")], model="other")
    return path


def _keys(path, value):
    """The conversation's own JSON is the client's and the backend's to change."""
    if isinstance(value, list):
        for element in value:
            yield from _keys(f"{path}[]", element)
    elif isinstance(value, dict):
        for key, member in value.items():
            yield f"{path}.{key}"
            if key not in ("request", "frame", "output", "headers"):
                yield from _keys(f"{path}.{key}", member)


def surface(folder):
    return {*python_api(), *commands(), *addon(folder), *json_keys(folder)}


def documented(lines):
    """Keep a line if each name in it stands as code in the README or the docs."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    words = set(_NAME.findall(" ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text)))) | {"__enter__", "__exit__"}
    words |= {word.lower() for word in words if word.startswith("Codex")}  # the views
    return [line for line in lines if words.issuperset(_NAME.findall(_NO_NAME.sub(" ", line)))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(documented(surface(Path(scratch)))), sep="\n")
