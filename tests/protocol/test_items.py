import pytest

from mitmcodex.protocol.codex_edits import as_sent_back
from mitmcodex.protocol.items import PASSTHROUGH, Item, first_unanswered

KINDS = {
    "u": {"role": "user", "content": "hi"},
    "a": {"type": "message", "role": "assistant"},
    "r": {"type": "reasoning"},
    "c": {"type": "function_call"},
    "o": {"type": "function_call_output"},
    "z": {"type": "compaction"},
}


@pytest.mark.parametrize("history", ["|", "|uu", "ura|uu", "urcc|oo", "|uru", "uar|u", "uuz|u", "ura|"])
def test_items_are_new_until_the_model_has_answered_them(history):
    items = [Item.of(KINDS[letter]) for letter in history.replace("|", "")]
    assert first_unanswered(items) == history.index("|")


def test_replaying_keeps_what_it_does_not_know_and_invents_no_id():
    replayed = as_sent_back(Item(b'{"type":"hologram","size":1e999}'), "turn-1")
    assert replayed.raw == b'{"type":"hologram","size":1e999,"%b":{"turn_id":"turn-1"}}' % PASSTHROUGH.encode()


def test_a_turn_id_from_the_server_stays():
    item = {"type": "function_call", "id": "fc_1", PASSTHROUGH: {"turn_id": "theirs"}}
    assert as_sent_back(Item.of(item), "ours").json() == item
