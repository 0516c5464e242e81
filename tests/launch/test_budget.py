import sys

import pytest

from mitmcodex.testing import Reply


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize("real_codex", ["newest-codex"], indirect=True)
def test_run_stops_codex_at_its_budget_though_codex_retries_and_falls_back_to_https(wrap, backend, tmp_path):
    (tmp_path / "plugins.toml").write_text("[budget]\nturns = 2\nmode = 'observe'", encoding="utf-8")
    codex = wrap("--budget", "2,000,000", f"--set=codex_plugin_config={tmp_path / 'plugins.toml'}")
    failures = [Reply(cut_after=2) for _ in range(6)]
    backend.script(Reply(command="echo 1"), *failures, Reply(command="echo 2"))
    done = codex.exec("Count")
    assert done.returncode == 1 and "would pass turns = 2" in done.stderr and "in 2 turns" in done.stderr
    assert (codex.sockets, len(backend.turns)) == (6, 8)  # so the last turn that was sent came as a POST
