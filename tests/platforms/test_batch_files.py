"""No shell sees a prompt, where Codex is a batch file."""

import pytest

from mitmcodex.launch.batch_files import Unsafe, without_shell
from tests.platforms import shims

PROMPT = 'rename "a & echo SECOND" please\nand keep %OS%'


@pytest.fixture
def node(tmp_path, monkeypatch):
    (path := tmp_path / "node.exe").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    return str(path)


@pytest.mark.parametrize("shim", [shims.NPM, shims.PNPM], ids=["npm", "pnpm"])
def test_a_shim_gives_way_to_node_and_prefers_the_one_beside_it(tmp_path, node, shim):
    codex = shims.install(folder := tmp_path / "my npm", shim)
    assert without_shell([str(codex), "exec", PROMPT], "win32") == [node, str(folder / shims.SCRIPT), "exec", PROMPT]
    (folder / "node.exe").touch(0o700)
    assert without_shell([str(codex)], "win32")[0] == str(folder / "node.exe")


def test_a_shim_may_start_another_or_a_program(tmp_path, node):
    shims.install(tmp_path / "global")
    (outer := tmp_path / "codex.CMD").write_text('@"%~dp0\\global\\codex.cmd"   %*\n', encoding="utf-8")
    assert without_shell([str(outer), PROMPT], "win32") == [node, str(tmp_path / "global" / shims.SCRIPT), PROMPT]
    outer.write_text('@echo off\n"%~dp0bin\\codex.exe" %*\n', encoding="utf-8")
    assert without_shell([str(outer), PROMPT], "win32") == [str(tmp_path / "bin" / "codex.exe"), PROMPT]


@pytest.mark.parametrize("prompt", [PROMPT, "a&b", "a|b", "a>b", "%OS%", "one\ntwo", "a^b"])
@pytest.mark.parametrize(
    "text",
    [f"@SET CODEX_HOME=D:\\work\n{shims.NPM}", shims.NPM.replace("node", "bun"), '@"%~dp0codex.cmd" %*', ""],
    ids=["sets-a-variable", "another-interpreter", "starts-itself", "empty"],
)
def test_any_other_batch_file_gets_only_arguments_that_cmd_leaves_alone(tmp_path, node, text, prompt):
    (codex := tmp_path / "codex.cmd").write_text(text, encoding="utf-8")
    harmless = [str(codex), "-c", 'a=""', "Fix the bug, please"]
    assert without_shell(harmless, "win32") == harmless
    with pytest.raises(Unsafe, match="standard input"):
        without_shell([str(codex), prompt], "win32")
    assert without_shell([str(codex), prompt], "linux") == [str(codex), prompt]
