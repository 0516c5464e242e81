import pytest

from mitmcodex.mitm.files import flowfile
from tests.support import mitmcodex
from tests.support.stock import stock_mitmdump


@pytest.mark.parametrize(  # the tests of scrub take the other two pairs
    ("websockets", "real_codex"), [(True, "pypi-codex"), (False, "newest-codex")], indirect=["real_codex"]
)
def test_real_codex_through_stock_mitmdump(backend, me, start_codex, tmp_path, websockets):
    backend.websockets, path = websockets, tmp_path / "stock.flows"
    with stock_mitmdump(backend, path) as stock:
        codex = start_codex(stock)
        codex.ask("Run echo one")
        codex.compact()
        codex.ask("two")
        assert (codex.sockets, codex.retries) == (int(websockets), 0)
        codex.stop()

    records = list(flowfile.read(path))
    turns = [record for record in records if record.meta.kind == "turn" and not record.meta.prewarm]
    assert [turn.meta.number for turn in turns] == [1, 2, 3, 4]
    for turn, seen in zip(turns, backend.turns, strict=True):
        assert [item.id for item in turn.request.items] == [item.get("id", "") for item in seen.items]
        assert [item.json() for item in turn.reply.items] == seen.output
        assert (turn.rebuilt, turn.meta.outcome, turn.meta.thread) == (websockets, "completed", codex.thread)
        assert turn.meta.usage.input > 0
    assert any(record.meta.kind == "sibling" and "/models" in record.meta.target for record in records)
    held = repr([(r.meta, r.headers, r.response_headers, r.frame, r.body, r.response_body) for r in records])
    assert any(secret.encode() in path.read_bytes() for secret in me.issued)
    assert not any(secret in held for secret in me.issued)
    done = mitmcodex("lint", path)
    assert (done.returncode, done.stdout) == (0, "Turns checked: 4. Findings: none.\n")
