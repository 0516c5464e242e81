"""The conversations in the committed cassettes. `record_captures.py` records them, and the tests hold them again."""

from pathlib import Path

from mitmcodex.testing import Reply

CASSETTES = Path(__file__).with_name("cassettes")


def tool_loop(codex):
    return [codex.ask("Run echo hello"), codex.ask("What did it print?")]


def steering(codex):
    codex.start("Tell a long story")
    codex.wait_for("item/agentMessage/delta")
    codex.steer("Make it short")
    return [codex.finish()]


def compaction(codex):
    return [codex.ask("Remember the word pear"), codex.compact(), codex.ask("Which word?")]


def failover(codex):
    return [codex.ask("First"), codex.ask("Second")]


def model_of(name):
    """Codex interrupts only its default, lite model."""
    return None if name == "steering" else "gpt-5.5"


def prepare(name, backend, proxy):
    """What a scenario needs only while it is recorded."""
    if name == "steering":
        backend.script(Reply(text="Once upon a time there was a proxy.", pause_after=6))
    if name == "failover":
        proxy.add_account(backend.account("personal", turns_left=1), priority=1)
        proxy.add_account(backend.account("work"))


SCENARIOS = {"tool-loop": tool_loop, "steering": steering, "compaction": compaction, "failover": failover}
