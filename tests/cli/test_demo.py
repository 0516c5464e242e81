from tests.support import mitmcodex


def test_the_demo_passes_with_real_codex(real_codex, tmp_path):
    passes("auto", f"real Codex ({real_codex})", tmp_path)


def test_the_demo_passes_with_the_scripted_client(tmp_path):
    passes("scripted", "the scripted client", tmp_path)


def passes(client, says, tmp_path):
    done = mitmcodex("demo", "--client", client, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert says in done.stdout
    assert done.stdout.count("\nok ") == 5
    assert "personal -> work" in done.stdout
    (page,) = tmp_path.glob("mitmcodex-report-*/demo.html")
    assert page.as_uri() in done.stdout
    assert "It printed: hello" in page.read_text(encoding="utf-8")
    assert not (tmp_path / "mitmcodex-home").exists()


def test_a_relative_path_to_codex_works(newest_codex, monkeypatch, tmp_path):
    monkeypatch.chdir(newest_codex.parents[1])
    done = mitmcodex("demo", "-o", tmp_path / "demo.html", env={"MITMCODEX_CODEX": "bin/codex"})
    assert (done.returncode, f"real Codex ({newest_codex.resolve()})" in done.stdout) == (0, True), done
