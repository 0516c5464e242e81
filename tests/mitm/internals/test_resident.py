"""A bare `mitmdump -s` is safe to leave on: on loopback, for its own user, and never without its policy."""

import os
import shutil
import subprocess
import sys

import httpx
import psutil
import pytest

from mitmcodex.launch.tools import launcher
from mitmcodex.testing import Proxy, ScriptedClient
from tests.support import SCRIPT, eventually, need, program

TOKEN = "ghp_" + "a1B2c3" * 6


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_it_listens_on_loopback_unless_the_user_names_a_host(backend, me, tmp_path, cleanup):
    settings = [f"--set={name}={value}" for name, value in {**backend.options, "confdir": tmp_path}.items()]
    command = [*launcher("mitmdump"), "-s", SCRIPT, *settings, "--mode=regular@0", "--mode=socks5@127.0.0.2:0"]
    process = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    cleanup.callback(process.terminate)
    said = ""
    while "openai_base_url" not in said:
        said += process.stdout.readline() or pytest.fail(said)
    listening = dict(each.laddr for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN")
    assert (set(listening), "*:" in said) == ({"127.0.0.1", "127.0.0.2"}, False)
    with ScriptedClient(f"http://127.0.0.1:{listening['127.0.0.1']}/v1", me.headers) as client:
        assert client.ask("hello").text == "You said: hello"


def test_the_policy_outlasts_a_script_that_breaks_or_goes_missing(backend, me, tmp_path):
    script = shutil.copy(SCRIPT, tmp_path / "codex.py")
    options = {"codex_plugins": "leak-guard", "codex_hosts": "localhost", "codex_record": tmp_path / "out.jsonl"}
    with Proxy(backend, options, script=script) as proxy:

        def ask():
            body = {"model": "m", "store": False, "input": [ScriptedClient.user(f"It is {TOKEN}")]}
            url = f"{backend.url.replace('127.0.0.1', 'localhost')}/backend-api/codex/responses"
            assert httpx.post(url, json=body, headers=me.headers, proxy=proxy.url).status_code == 200

        script.write_text("def (", encoding="utf-8")
        proxy.wait_for("SyntaxError")
        ask()
        shutil.copy(SCRIPT, script)
        eventually(lambda: proxy.output.count("openai_base_url") == 2)
        ask()
        script.unlink()
        proxy.wait_for("Un-loading script")
        ask()
        assert proxy.stop() == 0
    assert [turn.texts for turn in backend.turns] == [["It is [REDACTED:github-token]"]] * 3
    assert proxy.output.count(" | turn ") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_another_user_of_the_machine_is_served_only_with_the_client_token(backend, start_proxy):
    need("A second user, which takes root,", os.geteuid() == 0)

    def status(proxy, *arguments, user=65534):
        request = ["-s", "-o", os.devnull, "-w", "%{http_code}", "-d", '{"model":"m","input":"hi","store":false}']
        arguments = arguments or [f"{proxy.base_url}/responses"]
        return subprocess.run([program("curl"), *request, *arguments], user=user, capture_output=True).stdout

    proxy = start_proxy()
    proxy.add_account(backend.account("mine"))
    through_itself = ["-p", "-x", proxy.url, "-H", "host: localhost", f"http://127.1:{proxy.port}/v1/responses"]
    assert (status(proxy), status(proxy, *through_itself), backend.turns) == (b"403", b"403", [])
    assert status(proxy, user=0) == b"200"
    guarded = start_proxy(codex_client_token="shared")
    assert status(guarded, "-H", "authorization: Bearer shared", f"{guarded.base_url}/responses") == b"200"
