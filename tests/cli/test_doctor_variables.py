"""The doctor reads the proxy variables as Codex does."""

import os
import sys

import pytest

from mitmcodex.doctor import config
from mitmcodex.launch.route import CodexRoute
from mitmcodex.launch.variables import NetworkVariables


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.skipif(sys.platform == "win32", reason="its variables have no case")
def test_the_upper_case_wins(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:8080")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:3128")
    assert config.forward_proxy(NetworkVariables(os.environ)).port == 8080


@pytest.mark.parametrize(
    ("listed", "is_bypassed"), [("localhost, *", True), (".chatgpt.com", True), ("gpt.com", False)]
)
def test_no_proxy_is_read_entry_by_entry(monkeypatch, tmp_path, listed, is_bypassed):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:8080")
    monkeypatch.setenv("NO_PROXY", listed)
    notes = config.check(CodexRoute(tmp_path))
    assert any(note.level == "problem" for note in notes) == is_bypassed
