"""A real job for real Codex: a repository with a bug, an MCP server, and a stand-in model that reads what tools print.

`python -m tests.playback.job 20` records it on both kinds of model, replays it so many times, and then breaks the code.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from mitmcodex.testing import Codex, FakeBackend, Reply, find_codex
from mitmcodex.testing.backend import upstream_options
from mitmcodex.testing.codex import NOWHERE
from mitmcodex.testing.replies import text_of
from tests.support import mitmcodex

PROMPT = "Fix ticket 7, and commit the fix"
MCP_SERVER = """
import json, sys, time
for request in map(json.loads, sys.stdin):
    tool = {"name": "ticket", "description": "Read a ticket.", "inputSchema": {"type": "object", "properties": {}}}
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "tracker", "version": "1"}},
        "tools/list": {"tools": [tool]},
        "tools/call": {"content": [{"type": "text", "text": f"add() subtracts. Read at {time.time()}"}]},
    }
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}
        print(json.dumps(reply), flush=True)
"""
FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return 2 * a\n",
    "test_calc.py": "from calc import *\n\n\ndef test_add(tmp_path):\n    assert add(2, 3) == 5, object()\n\n\n"
    "def test_double():\n    assert double(4) == 8\n",
    "build.sh": 'echo building; sleep "$(cat .pause)"; echo built > built.txt; echo done\n',
    ".gitignore": ".pause\nbuilt.txt\n__pycache__\n.pytest_cache\n",
}
PATCH = "*** Begin Patch\n*** Update File: calc.py\n@@\n-    return a - b\n+    return a + b\n*** End Patch"
PYTEST = "python -m pytest -q"


def make_repository(folder, *, pause=0.0, has_other_commit=False, is_broken=False):
    def git(*words):
        subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)

    folder.mkdir(parents=True)
    for name, text in {**FILES, ".pause": str(pause)}.items():
        (folder / name).write_text(text.replace("2 * a", "3 * a") if is_broken else text, "utf-8")
    git("init", "-b", "main")
    for key, value in (("user.name", "Dev"), ("user.email", "dev@corp.test"), ("commit.gpgsign", "false")):
        git("config", key, value)
    git("add", ".")
    git("commit", "-m", "Add the calculator", "-m", str(folder))
    if has_other_commit:
        git("commit", "--allow-empty", "-m", "Mention an error in the notes")
    return folder


class Model:
    """Answers with the steps of a generator, each of which gets all that Codex sent back for it."""

    def __init__(self, steps, *, runs_scripts):
        self.runs_scripts, self._numbers, self._steps, self._seen = runs_scripts, itertools.count(), steps(self), None

    def __call__(self, request):
        news = self._seen and "\n".join(map(text_of, request.items[self._seen :]))
        self._seen = len(request.items)
        step = self._steps.send(news)
        return Reply(text=step) if isinstance(step, str) else Reply(items=step)

    def item(self, kind, name, **fields):
        return [{"type": kind, "call_id": f"call_{next(self._numbers)}", "name": name, **fields}]

    def call(self, tool, arguments, prints="r"):
        if self.runs_scripts:
            script = f"const r = await tools.{tool}({json.dumps(arguments)}); text({prints});"
            return self.item("custom_tool_call", "exec", input=script)
        if tool == "apply_patch":
            return self.item("custom_tool_call", tool, input=arguments)
        namespace, _, name = tool.rpartition("__")
        return self.item("function_call", name, arguments=json.dumps(arguments), namespace=namespace or None)

    def run(self, command, prints="r", **more):
        """Run a command to its end, and return what it printed."""
        said = latest = yield self.call("exec_command", {"cmd": command, **more}, prints)
        while session := re.search(r'(?:session ID |"session_id":|>running )(\d+)', latest):
            said += (latest := (yield self.call("write_stdin", {"session_id": int(session[1]), "chars": ""})))
        return said


def whole_job(model):
    yield model.call("mcp__tracker__ticket", {})
    yield from model.run("ls -la", "r.output")
    yield from model.run("git status", "r.output")
    first = re.search(r"([0-9a-f]{7,}) Add the calc", (yield from model.run("git log --oneline", "r.output")))[1]
    yield from model.run(f"git show --stat {first}")
    yield from model.run("grep -rn 'def add' --include='*.py' .", "r.output")
    yield from model.run(PYTEST)
    scratch = re.search(r"/[\w/.-]*tmp\.\w{10}", (yield from model.run("mktemp -d; date")))[0]
    yield from model.run(f"cp calc.py {scratch}/calc.py")
    yield model.call("apply_patch", PATCH)
    yield from model.run(f"diff {scratch}/calc.py calc.py; rm -r {scratch}")
    yield from short_job(model)


def short_job(model):
    yield from model.run(PYTEST, "r.output")
    yield from model.run("sh build.sh", yield_time_ms=250)
    yield from model.run("cat built.txt")
    commit = re.search(r"\[main (\w+)", (yield from model.run("git commit --allow-empty -am 'Fix add'")))[1]
    yield from model.run(f"git show --stat {commit}")
    yield f"Fixed in {commit}."


def run_codex(folder, model, cassette, *arguments, backend=None, env=None):
    """Run the job with `mitmcodex run --cassette`. Without a backend, Codex has no login and nothing to dial."""
    server = {"command": sys.executable, "args": ["-c", MCP_SERVER], "required": True}
    config = {f"mcp_servers.tracker.{key}": value for key, value in server.items()}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"PATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "SSL_CERT_FILE": "", **(env or {})}
    with Codex("http://127.0.0.1:9", backend, backend and backend.account("me"), model=model, config=config) as codex:
        settings = codex.home / "config.toml"
        settings.write_text(re.sub("openai_base_url.*\n", "", settings.read_text("utf-8")), "utf-8")
        given = [
            f"--set={name}={url}" for name, url in (backend.options if backend else upstream_options(NOWHERE)).items()
        ]
        command = [find_codex(), "exec", "--skip-git-repo-check", "-C", folder, PROMPT]
        done = mitmcodex("run", *given, "--cassette", cassette, *arguments, "--", *command, env=codex.environment | env)
    assert "responses_retry" not in done.stderr, done.stderr
    return done


def head_of(folder):
    return subprocess.run(["git", "-C", folder, "rev-parse", "--short", "HEAD"], capture_output=True, text=True).stdout


def demonstrate(root, replays):
    places = [("Asia/Tokyo", "ja_JP.UTF-8"), ("America/Los_Angeles", "C"), ("Europe/Berlin", "de_DE.UTF-8")]
    for model, name in ((None, "scripts"), ("gpt-5.5", "functions")):
        cassette = root / f"{name}.jsonl"
        with FakeBackend() as backend:
            backend.respond = Model(whole_job, runs_scripts=model is None)
            folder = make_repository(root / f"{name}-recorded", pause=0.6 * (model is None))
            done = run_codex(folder, model, cassette, "--record-mode", "once", backend=backend)
        print(f"{name}: status {done.returncode},", re.search(r"recorded \d+ turns", done.stderr)[0], flush=True)
        passed = 0
        for number, (zone, locale) in zip(range(replays), itertools.cycle(places), strict=False):
            folder = make_repository(root / f"{name} {number}", pause=number % 2, has_other_commit=number % 4 > 1)
            done = run_codex(folder, model, cassette, env={"TZ": zone, "LC_ALL": locale})
            passed += (is_right := (done.returncode, done.stdout) == (0, f"Fixed in {head_of(folder).strip()}.\n"))
            print(end="" if is_right else done.stderr[-3000:])
        print(f"{name}: {passed} of {replays} passed, at a load of {os.getloadavg()[0]:.1f}.")
        print(*re.findall("mitmcodex replay: .*differed.*", done.stderr))
        done = run_codex(make_repository(root / f"{name}-broken", is_broken=True), model, cassette)
        print(f"{name}, broken: status {done.returncode},", *re.findall("replay miss: .*", done.stderr)[:1], flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        demonstrate(Path(*sys.argv[2:] or [temporary]), int(sys.argv[1]))
