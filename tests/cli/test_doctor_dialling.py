"""`mitmcodex doctor` against a real proxy, and a log that real Codex wrote."""

import json
import os
import socket
from datetime import date
from pathlib import Path

import pytest

from mitmcodex.testing import Reply
from tests.support import eventually, mitmcodex
from tests.support.lossy import lossy_proxy


@pytest.fixture(autouse=True)
def no_inherited_ca(monkeypatch):
    for name in ("CODEX_CA_CERTIFICATE", "SSL_CERT_FILE", "CODEX_SQLITE_HOME"):
        monkeypatch.delenv(name, raising=False)


def doctor(config=None, *arguments, **env):
    if config is not None:
        home = Path(os.environ["CODEX_HOME"])
        home.mkdir(exist_ok=True)
        (home / "config.toml").write_text(config, encoding="utf-8")
    done = mitmcodex("doctor", "--json", *arguments, env={name: str(value) for name, value in env.items()})
    report = json.loads(done.stdout)
    assert done.returncode == any(check["level"] == "problem" for check in report["checks"])
    return report


def said(report, area):
    return "\n".join(f"{check['level']}: {check['text']}" for check in report["checks"] if check["check"] == area)


def test_it_finds_the_proxy_and_nothing_reaches_the_backend(backend, proxy):
    proxy.add_account(backend.account("stale", token_lifetime=-1))
    report = doctor(f'openai_base_url = "{proxy.base_url}/"')
    assert said(report, "proxy") == f"ok: mitmcodex answers at {proxy.url}."
    assert "ok: stale is ready." in said(report, "accounts")
    assert said(doctor(f'openai_base_url = "{proxy.url}/v1"'), "proxy").startswith("ok")
    assert "problem: mitmcodex serves nothing at" in said(doctor(f'openai_base_url = "{proxy.url}"'), "proxy")
    assert backend.requests == []


def test_it_checks_the_ca_of_a_forward_proxy(backend, proxy, start_proxy):
    trusting = doctor("", HTTPS_PROXY=proxy.url, CODEX_CA_CERTIFICATE=proxy.ca_file)
    assert said(trusting, "proxy").startswith("ok: mitmcodex answers")
    assert said(trusting, "CA").startswith("ok: The proxy's certificate is trusted by CODEX_CA_CERTIFICATE")
    assert "problem: The proxy's certificate is not trusted" in said(doctor("", HTTPS_PROXY=proxy.url), "CA")

    other = start_proxy(codex_client_token="a-client-token")
    mixed_up = doctor("", HTTPS_PROXY=other.url, CODEX_CA_CERTIFICATE=proxy.ca_file)
    assert "is not trusted by CODEX_CA_CERTIFICATE" in said(mixed_up, "CA")
    assert "warning: It refuses a request with no credentials: send codex_client_token" in said(mixed_up, "proxy")
    assert backend.requests == []


def test_it_tells_a_closed_port_from_another_server(backend):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        report = doctor(f'openai_base_url = "http://127.0.0.1:{reserved.getsockname()[1]}/v1"')
    assert said(report, "proxy").startswith("problem: Nothing answers")
    report = doctor(f'openai_base_url = "{backend.url}/backend-api/codex"')
    assert "answers (401), but not as mitmcodex does" in said(report, "proxy")
    assert not any("authorization" in seen.headers for seen in backend.requests)


def test_it_counts_what_real_codex_hid_behind_a_lossy_proxy(backend, me, start_proxy, start_codex, real_codex):
    with lossy_proxy(start_proxy(codex_pool=False), "drop-answers") as lossy:
        codex = start_codex(lossy)
        for word in ("one", "two"):
            assert codex.ask(f"Run echo {word}").answer == f"It printed: {word}"
        backend.script(Reply.failed("context_length_exceeded"))
        assert codex.ask("three").status == "failed"
        backend.rejections.clear()

        def counted():  # Codex writes its log in batches, and this reads it while it is open
            report = doctor(None, "--codex-home", codex.home)
            return report if len(report["log"]) == 2 else None

        report = eventually(counted, timeout=40)
    assert codex.retries == 2
    logs_text = "node_modules" not in real_codex.parts  # 0.177 logs only the status
    cause = "tool output without its call" if logs_text else "HTTP 502"
    assert [(row["event"], row["cause"], row["count"]) for row in report["log"]] == [
        ("hidden retry", cause, 2),
        ("rejection", "context window full", 1),
    ]
    assert abs((date.fromisoformat(report["log"][0]["day"]) - date.today()).days) <= 1
    assert ("A proxy may be losing history" in said(report, "log")) == logs_text

    codex.stop()
    done = mitmcodex("doctor", "--codex-home", codex.home)
    assert "Retries: 2, of which hidden: 2. Rejections: 1." in done.stdout
    assert cause in done.stdout
    assert not any(secret in done.stdout for secret in me.issued)
