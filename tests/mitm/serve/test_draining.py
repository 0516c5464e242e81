"""An orderly stop lets running turns finish. The bound and the second Ctrl-C are tested with what they save."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mitmcodex.testing import Reply
from tests.support import flows_in


@pytest.mark.parametrize("how", ["the channel", *["SIGTERM"] * (sys.platform != "win32")])
def test_running_turns_finish_and_no_new_one_is_sent(start_proxy, connect, backend, tmp_path, how):
    proxy = start_proxy("-w", tmp_path / "out", codex_drain=600)
    on_socket, posting, late = (connect(proxy) for _ in range(3))
    late.ask("early")
    backend.script(first := Reply(pause_after=3), second := Reply(pause_after=3))
    with ThreadPoolExecutor() as threads:
        on_socket.start([on_socket.user("one")])
        assert first.paused.wait(20)
        posted = threads.submit(posting.post, [posting.user("two")])
        assert second.paused.wait(20)
        threads.submit(proxy.process.terminate if how == "SIGTERM" else proxy.stop)
        proxy.wait_for("Waiting up to 600 s for 2 running turns")
        late.start([late.user("too late")])
        first.resume.set()
        assert on_socket.finish().text == "You said: one"
        second.resume.set()
        assert posted.result().text == "You said: two"
    assert proxy.process.wait(20) == 0
    with pytest.raises(ConnectionError):
        late.finish()
    assert [turn.texts[-1] for turn in backend.turns] == ["early", "one", "two"]
    assert [flow.metadata["codex"]["outcome"] for flow in flows_in(tmp_path / "out", "turn")] == ["completed"] * 3
