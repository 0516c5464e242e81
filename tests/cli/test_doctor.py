"""doctor's checks that dial nothing. The rest are in test_doctor_dialling.py."""

import contextlib
import os
import sqlite3
from datetime import datetime

import pytest

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.doctor import config, logins, logs, proxy
from mitmcodex.launch.route import BadConfig, CodexRoute
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.testing import FakeAccount

BASE = 'openai_base_url = "http://127.0.0.1:9/backend-api/codex"\n'


def text(notes):
    return "\n".join(f"{note.level}: {note.text}" for note in notes)


@pytest.fixture
def check(tmp_path):
    def checked(content):
        (tmp_path / "config.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return text(config.check(CodexRoute(tmp_path)))

    return checked


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (BASE + 'chatgpt_base_url = "http://127.0.0.1:9/backend-api/"', "problem: chatgpt_base_url has the base URL's"),
        ("[projects.home]\n" + BASE, "problem: openai_base_url is inside [projects.home]"),
        ('model_provider = "x"\n[model_providers.x]\nbase_url = "http://[::1]:9/v1"', "base URL is http://[::1]:9/v1."),
        (BASE + 'model_provider = "x"', "Codex then ignores openai_base_url"),
        ('openai_base_url = "https://chatgpt.com/backend-api/codex"', "names no proxy"),
        ('openai_base_url = "http://me:secret@127.0.0.1:9/v1?key=secret"', "base URL is http://127.0.0.1:9/v1."),
        (BASE.encode("utf-16"), "Codex will not start. Save it as UTF-8.\nok: Codex's base URL is"),
    ],
)
def test_config(check, content, expected):
    assert expected in check(content)


def test_a_config_that_stops_codex_is_a_problem(check):
    assert check(BASE.encode("utf-16")).startswith("problem: ")


def test_a_good_config_is_good_however_it_was_saved(check):
    content = BASE + 'chatgpt_base_url = "http://127.0.0.1:10/backend-api/"\n'
    for saved in content, content.replace("\n", "\r\n").encode("utf-8-sig"):
        assert check(saved) == "ok: Codex's base URL is http://127.0.0.1:9/backend-api/codex."


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (BASE + BASE, "not valid TOML.*line 2"),
        (BASE.encode() + "# café".encode("cp1252"), r"not UTF-8 \(line 2\)"),
        ('openai_base_url = "127.0.0.1:9"', "openai_base_url is not an http"),
        ('openai_base_url = "http://127.0.0.1:port"', "openai_base_url is not an http"),
        ("openai_base_url = 9", "openai_base_url is not an http"),
    ],
)
def test_a_bad_config_names_its_fault(check, content, reason):
    with pytest.raises(BadConfig, match=reason):
        check(content)


def test_proxy_variables(check, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://office.invalid:3128")
    assert config.forward_proxy(NetworkVariables(os.environ)) is None
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:9")
    assert check("") == "ok: HTTPS_PROXY sends Codex through http://127.0.0.1:9."
    monkeypatch.setenv("NO_PROXY", "localhost, .chatgpt.com")
    assert "problem: NO_PROXY covers OpenAI's hosts" in check("")
    monkeypatch.setenv("HTTP_PROXY", "127.0.0.1:9")
    assert "Add 127.0.0.1 to NO_PROXY" in check(BASE)


def test_a_ca_file_that_cannot_be_used(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_CA_CERTIFICATE", str(tmp_path / "ca.pem"))
    assert "problem: Cannot use CODEX_CA_CERTIFICATE" in text(proxy.check_ca(None, None, NetworkVariables(os.environ)))
    (tmp_path / "ca.pem").write_text("words", encoding="utf-8")
    assert "it holds no PEM certificate" in text(proxy.check_ca(None, None, NetworkVariables(os.environ)))


def on_disk(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


def test_accounts(tmp_path):
    me, auth = FakeAccount("me"), tmp_path / "auth.json"
    assert "warning: There is no" in text(logins.check(auth))
    assert not default_path().parent.exists()

    me.write_auth(auth)
    with Store(default_path()) as store:
        store.add(Account("copy", login := Login(me.auth_json())))
        store.replace_login(login, login, dead="it was revoked")
    default_path().chmod(0o644)
    before = on_disk(default_path().parent)
    said = text(logins.check(auth))
    assert "problem: copy needs a new login (it was revoked)" in said
    assert "problem: copy and Codex share a refresh token" in said
    assert "problem: No account in the pool can serve" in said
    assert not any(secret in said for secret in me.issued)
    assert on_disk(default_path().parent) == before

    default_path().write_bytes(b"not a database" * 99)
    assert "is not a readable account store" in text(logins.check(auth))


SPANS = "turn{cwd=/home/rate-limit/status 404}:handle_response_stream_error{request=Sampling}: "
OLD = SPANS + "retrying... turn_id=t retries={} max_retries=5 sampling_error="
NEW = SPANS + "retrying... turn_id=t request=Sampling retries={} max_retries=5 delay=194ms "
RETRIES = "codex_core::responses_retry"
LINES = [
    (1, RETRIES, "WARN", OLD.replace("{}", "1") + "unexpected status 502 Bad Gateway: down"),
    (1, RETRIES, "WARN", NEW.replace("{}", "1") + 'error_kind="unexpected_status" http_status_code=502'),
    (1, RETRIES, "WARN", OLD.replace("{}", "2") + "stream disconnected before completion: websocket closed"),
    (2, RETRIES, "WARN", NEW.replace("{}", "1") + 'error_kind="stream"'),
    (2, "codex_core::client", "WARN", SPANS + "falling back to HTTP"),
    (2, "codex_core::session::turn", "INFO", SPANS + "Turn error: No tool output found for function call c."),
    (2, "codex_core::session::turn", "INFO", SPANS.encode() + b'Turn error: {"status":400,"error":"\xff"}'),
    (2, "codex_core::session::turn", "TRACE", "the user pasted: Turn error: something"),
    (2, "codex_core::client", "WARN", None),
]


def test_both_log_formats_are_counted_by_day_and_cause(tmp_path):
    path = tmp_path / "odd ?#% name" / "logs_2.sqlite"
    path.parent.mkdir()
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE logs (ts INTEGER, target TEXT, level TEXT, feedback_log_body TEXT)")
        rows = [(int(datetime(2026, 3, day, 23, 30).timestamp()), *rest) for day, *rest in LINES]
        database.executemany("INSERT INTO logs VALUES (?, ?, ?, ?)", rows)
    before = on_disk(path.parent)
    notes, counts = logs.check(path)
    assert [(count.day, count.event, count.cause, count.count) for count in counts] == [
        ("2026-03-01", "hidden retry", "HTTP 502", 2),
        ("2026-03-01", "shown retry", "stream closed", 1),
        ("2026-03-02", "fallback to HTTPS", "-", 1),
        ("2026-03-02", "hidden retry", "stream closed, or previous response not found", 1),
        ("2026-03-02", "rejection", "HTTP 400", 1),
        ("2026-03-02", "rejection", "tool call without its output", 1),
    ]
    assert "losing history, last on 2026-03-02" in text(notes)
    assert on_disk(path.parent) == before


def test_a_log_vouches_only_for_the_time_that_it_covers(tmp_path):
    path = tmp_path / "logs_2.sqlite"
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as database:
        database.execute("CREATE TABLE logs (ts INTEGER, target TEXT, level TEXT, feedback_log_body TEXT)")
        assert text(logs.check(path)[0]).startswith(f"warning: {path} is empty")
        database.execute("INSERT INTO logs VALUES (?, 'a', 'INFO', 'b')", [int(datetime(2026, 3, 1, 12).timestamp())])
    assert text(logs.check(path)[0]).endswith("no rejections, up to its last line at 2026-03-01 12:00:00.")


@pytest.mark.parametrize("content", [b"", b"not a database" * 99])
def test_a_foreign_log_is_named(tmp_path, content):
    (tmp_path / "logs_2.sqlite").write_bytes(content)
    assert f"warning: Cannot read {tmp_path / 'logs_2.sqlite'}" in text(logs.check(tmp_path / "logs_2.sqlite")[0])
