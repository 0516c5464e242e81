"""The short form of the job in job.py, with real Codex and real tools."""

import pytest

from tests.playback.job import PATCH, Model, head_of, make_repository, run_codex, short_job


def fix_and_commit(model):
    yield model.call("apply_patch", PATCH)
    yield from short_job(model)


@pytest.mark.parametrize(
    ("model", "real_codex", "pauses"),
    [(None, "newest-codex", (0, 1.5)), ("gpt-5.5", "pypi-codex", (1.5, 0))],
    indirect=["real_codex"],
)
def test_a_job_replays_at_another_speed_and_fails_where_the_code_is_broken(
    model, real_codex, pauses, backend, tmp_path
):
    cassette, backend.respond = tmp_path / "job.jsonl", Model(fix_and_commit, runs_scripts=model is None)
    folder = make_repository(tmp_path / "recorded", pause=pauses[0])
    done = run_codex(folder, model, cassette, "--record-mode", "once", backend=backend)
    assert done.returncode == 0, done.stderr

    folder = make_repository(tmp_path / "other folder", pause=pauses[1], has_other_commit=True)
    done = run_codex(folder, model, cassette, env={"TZ": "Asia/Tokyo", "LC_ALL": "C"})
    assert (done.returncode, done.stdout) == (0, f"Fixed in {head_of(folder).strip()}.\n"), done.stderr
    assert "outputs differed from the recording" in done.stderr

    done = run_codex(make_repository(tmp_path / "broken", is_broken=True), model, cassette)
    assert (done.returncode, "replay miss: `python -m pytest -q` showed no" in done.stderr) == (1, model is None)
    assert model is None or "-q` ended with exit code 0 in the recording, and now ended with exit code 1" in done.stderr
