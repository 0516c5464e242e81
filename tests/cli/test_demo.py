import pytest

from mitmcodex.testing import find_codex
from tests.support import mitmcodex, need


@pytest.mark.parametrize(("client", "says"), [("auto", "real Codex ("), ("scripted", "the scripted client")])
def test_the_demo_passes_and_says_who_asked(client, says, tmp_path):
    if client == "auto":
        need("Codex", find_codex())
    done = mitmcodex("demo", "--client", client)
    assert done.returncode == 0, done.stdout + done.stderr
    assert says in done.stdout
    assert done.stdout.count("\nok ") == 5
    assert "personal -> work" in done.stdout
    assert not (tmp_path / "mitmcodex-home").exists()
