"""`mitmcodex check-proxy` as its users run it."""

import json
import signal
import socket
import subprocess
import sys
from xml.etree import ElementTree

import httpx
import psutil
import pytest
from click.testing import CliRunner

from mitmcodex.cli import check_proxy
from mitmcodex.conformance import logins
from mitmcodex.testing import FakeAccount
from tests.conformance.proxies import SmallProxy, error
from tests.support import EXAMPLES, eventually, mitmcodex

# Starts a child in a session of its own, and listens without ever answering.
STUBBORN = """
import os, socket, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
held = [server.accept(), server.accept()]
with open(sys.argv[2], "w") as file:
    file.write(f"{os.getpid()} {child.pid}")
time.sleep(600)
"""


@pytest.fixture
def ports():
    """Two free ones: the proxy's and the backend's."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


@pytest.fixture
def target(ports):
    return f"http://127.0.0.1:{ports[0]}/backend-api/codex", "--backend-port", ports[1]


@pytest.fixture
def invoke(monkeypatch):
    monkeypatch.setattr(check_proxy, "_stop_on_signals", lambda: None)
    return lambda *arguments: CliRunner().invoke(check_proxy.check_proxy, map(str, arguments), catch_exceptions=False)


def test_it_starts_the_proxy_reports_and_stops_it(ports, target, tmp_path):
    lossy = [sys.executable, EXAMPLES / "lossy_proxy.py", "--upstream", f"http://127.0.0.1:{ports[1]}"]
    only = ["--only", "answers-kept", "--only", "prompts-kept", "--only", "backend-closes"]
    done = mitmcodex(
        "check-proxy", *target, *only, "--json", "--junit", tmp_path / "out.xml", "--", *lossy, "--port", ports[0]
    )
    results = json.loads(done.stdout)
    assert (done.returncode, [result["result"] for result in results]) == (1, ["fail", "pass", "skip"])
    assert set(results[0]) == {"name", "result", "message"}
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert suite.find("testcase/failure").text == results[0]["message"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", ports[0]))


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_stops_the_whole_tree(ports, target, tmp_path):
    pids = tmp_path / "pids"
    command = ["check-proxy", *target, "--timeout", 600, "--", sys.executable, "-c", STUBBORN, ports[0], pids]
    with subprocess.Popen([sys.executable, "-m", "mitmcodex.cli", *map(str, command)], stderr=subprocess.PIPE) as run:
        family = [
            psutil.Process(int(pid)) for pid in eventually(lambda: pids.exists() and pids.read_bytes(), 60).split()
        ]
        run.send_signal(signal.SIGINT)
        assert (run.communicate(timeout=60)[1], run.returncode) == (b"", 130)
    eventually(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family))


def test_a_sound_proxy_gets_status_0(invoke, ports):
    with SmallProxy().serving(f"http://127.0.0.1:{ports[1]}") as url:
        done = invoke(f"{url}/", "--backend-port", ports[1], "--only", "answers-kept", "--timeout", 60)
    assert (done.exit_code, done.stdout) == (0, "pass  answers-kept\n1 passed, 0 failed, 0 skipped.\n")


def test_a_proxy_that_points_elsewhere_gets_one_request(invoke, ports):
    with logins.open_backend(0) as elsewhere, SmallProxy().serving(elsewhere.url) as url:
        done = invoke(url, "--backend-port", ports[1], "--json", "--timeout", 60)
    assert len(elsewhere.requests) == 1
    assert (done.exit_code, [result["result"] for result in json.loads(done.stdout)]) == (1, ["fail"])
    assert f"http://127.0.0.1:{ports[1]}/backend-api/codex as its upstream" in done.stderr


def test_a_dead_proxy_is_named(invoke, target):
    done = invoke(*target)
    assert (done.exit_code, done.stdout, "no connection to the proxy" in done.stderr) == (1, "", True)


def test_text_from_the_proxy_stays_text_and_the_key_stays_out(invoke, ports, tmp_path):
    nasty = "\x1b[2J\x00\ud800\uffff</failure><b>&\u202e"
    proxy = SmallProxy(down=lambda _: [error(400, nasty, "Wrong key sk-my-own-key")])
    with proxy.serving(f"http://127.0.0.1:{ports[1]}") as url:
        options = ["--only", "cache-headers", "--api-key", "sk-my-own-key", "--junit", tmp_path / "out.xml"]
        done = invoke(url, "--backend-port", ports[1], "--timeout", 60, *options)
    reported = ElementTree.parse(tmp_path / "out.xml").find(".//failure").text
    for text in (done.stdout, reported):
        assert "</failure><b>&" in text
        assert not any(unsafe in text for unsafe in ("\x1b", "\x00", "\u202e", "my-own-key"))


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--only", "answer-kept"], "Did you mean answers-kept?"),
        (["--api-key", "two\nlines"], "printable ASCII"),
        (["--", "no-such-program"], "Found no program no-such-program"),
        (["--", sys.executable, "-c", "exit('no \\x1b]0;config')"], "status 1. Its output ends:\nno \\x1b]0;config"),
        (["--", sys.executable, "-c", "pass"], "exited with status 0"),
    ],
)
def test_a_bad_argument_or_command_is_explained(invoke, target, more, said):
    done = invoke(*target, *more)
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("127.0.0.1:8080", "such as http://"),
        ("ws://127.0.0.1:8080", "such as http://"),
        ("http://127.0.0.1:port", "such as http://"),
        ("http://127.0.0.1:8080/v1/responses", "Leave /responses out"),
        ("http://127.0.0.1:{backend}/v1", "another port"),
    ],
)
def test_a_bad_url_is_explained(invoke, ports, url, said):
    done = invoke(url.format(backend=ports[1]), "--backend-port", ports[1])
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(("taken", "said"), [(0, "Something already listens"), (1, "Choose another --backend-port")])
def test_a_port_in_use_is_explained(invoke, ports, target, taken, said):
    with socket.create_server(("127.0.0.1", ports[taken])):
        done = invoke(*target, "--", sys.executable, "-c", "pass")
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr


def test_no_file_of_the_users_is_written_over(invoke, target, tmp_path):
    mine = FakeAccount("mine").write_auth(tmp_path / "auth.json")
    before = mine.read_bytes()
    (tmp_path / "link.json").symlink_to(tmp_path / "nowhere")
    for arguments in (["--write-login", mine], ["--write-login", tmp_path / "link.json"], [*target, "--junit", mine]):
        done = invoke(*arguments)
        assert (done.exit_code, "stays as it is" in done.stderr) == (2, True), done.stderr
    assert (mine.read_bytes(), (tmp_path / "nowhere").exists()) == (before, False)


def test_a_made_up_login_is_kept_and_works_in_a_later_run(invoke, tmp_path):
    path = tmp_path / "pool" / "auth.json"
    assert invoke("--write-login", path).exit_code == 0
    tokens = json.loads(written := path.read_bytes())["tokens"]
    assert (invoke("--write-login", path).exit_code, path.read_bytes()) == (0, written)
    with logins.open_backend(0) as backend, httpx.Client(base_url=backend.url, trust_env=False) as client:
        fresh = client.post("/oauth/token", json={"refresh_token": tokens["refresh_token"]}).json()
        usage = client.get("/backend-api/wham/usage", headers={"authorization": f"Bearer {fresh['access_token']}"})
    assert (fresh["account_id"], usage.json()["rate_limit"]["allowed"]) == (tokens["account_id"], True)
