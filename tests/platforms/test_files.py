"""Locks, and replacing a file that another program has open."""

import sys
from pathlib import Path

import pytest

from mitmcodex.captures import saving
from mitmcodex.captures.recording.appending import RecordingFile
from tests.support.recordings import by_hand, decoded

OLD, NEW = (by_hand({"asks": text, "says": "Hello"}).encode() for text in ("Old", "New"))


def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    first = RecordingFile(path := tmp_path / "a.jsonl", append=False)
    first.write(*decoded(OLD))
    for append in (False, True):
        with pytest.raises(saving.Refused, match="another mitmcodex is writing"):
            RecordingFile(path, append=append)
    first.write(*decoded(NEW))
    assert len(decoded(path.read_bytes())) == 2
    first.close()
    RecordingFile(path, append=True).close()


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """An open recording. Where that does not keep a file from being replaced, Windows' refusal is imitated."""
    (path := tmp_path / "a.jsonl").write_bytes(OLD)
    replace = Path.replace

    def refusing(draft, target):
        if not file.closed:
            raise PermissionError
        return replace(draft, target)

    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", refusing)
    with path.open("rb") as file:
        yield file


def test_the_new_content_is_kept_if_a_reader_holds_the_file(tmp_path, reader, monkeypatch):
    monkeypatch.setattr(saving, "_REPLACE_PAUSE", 0)
    path = Path(reader.name)
    with pytest.raises(saving.Refused) as refusal, saving.replacing(path, saving.RECORDING, private=False) as file:
        file.write(NEW)
    kept = Path(str(refusal.value).partition("The new content is in ")[2])
    assert (path.read_bytes(), kept.read_bytes(), kept.suffix) == (OLD, NEW, ".jsonl")


def test_a_reader_that_lets_go_is_waited_for(tmp_path, reader, monkeypatch):
    monkeypatch.setattr(saving.time, "sleep", lambda _: reader.close())
    with saving.replacing(Path(reader.name), saving.RECORDING, private=False) as file:
        file.write(NEW)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [NEW]
