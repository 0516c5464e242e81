"""What a release's docs showed keeps working."""

from pathlib import Path

from mitmproxy import flowfilter

from mitmcodex.testing import Reply
from tests.release.surface import surface
from tests.support import EXAMPLES, flows_in

SURFACES = sorted(Path(__file__).with_name("surfaces").iterdir())


def test_every_name_parameter_command_flag_option_and_json_key_is_still_there(tmp_path):
    offered = surface(tmp_path)
    lost = {path.stem: sorted(set(path.read_text(encoding="utf-8").splitlines()) - offered) for path in SURFACES}
    assert SURFACES
    assert lost == {path.stem: [] for path in SURFACES}


def test_the_documented_comment_filters_find_their_turns(start_proxy, connect, backend, tmp_path):
    proxy = start_proxy("-w", tmp_path / "run.mitm", codex_plugins=EXAMPLES / "no_force_push.py")
    proxy.add_account(backend.account("work"))
    client = connect(proxy, thread="0199c2f4-3a9d41be")
    client.ask("one")
    backend.script(Reply(command="git push --force"))
    client.ask("two")
    connect(proxy).post([client.user("three")])
    proxy.stop()
    turns = flows_in(tmp_path / "run.mitm", "turn")

    def found(text):
        return [number for number, flow in enumerate(turns, 1) if flowfilter.match(text, flow)]

    assert found('~comment "turn 2 "') == found("~comment denied") == found("~bq two") == [2]
    assert found('~comment "account work"') == [1, 2, 3]
    assert found("~comment 3a9d41be") == [1, 2]
