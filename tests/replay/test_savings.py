import json
import re

import pytest
from click.testing import CliRunner

from mitmcodex.cli.main import main
from mitmcodex.conversation import prices
from mitmcodex.conversation.reply import Usage

AT = "2026-06-01T12:00:00Z"
PLUGINS = """
from mitmcodex.plugins import Plugin, Rewrite, edit_text

def shortened(item):
    return edit_text(item, lambda text: text[:-4000])

class Steady(Plugin):
    def on_item(self, item):
        return shortened(item) if item.is_tool_output else None

class Shifting(Plugin):
    def on_request(self, turn):
        outputs = [index for index, item in enumerate(turn.items) if item.is_tool_output]
        return Rewrite(items={index: shortened(turn.items[index]) for index in outputs[:-2]})

class Allowing(Plugin):
    def on_request(self, turn):
        return None
"""


@pytest.fixture
def last_line(tmp_path):
    """Replay six turns. Each adds an output of 10,000 tokens, and finds all of the turn before it in the cache."""

    def rollout(model):
        yield "session_meta", {"id": "thread"}
        yield "turn_context", {"model": model}
        yield "response_item", {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]}
        for number in range(6):
            call = {"call_id": f"call_{number}"}
            tokens = 2000 + number * 10_010
            usage = {"input_tokens": tokens, "cached_input_tokens": max(0, tokens - 10_010), "output_tokens": 10}
            yield "response_item", {"type": "function_call", **call, "name": "exec_command", "arguments": "{}"}
            yield "token_usage_record", {"response_id": f"resp_{number}", "usage": usage}
            yield "response_item", {"type": "function_call_output", **call, "output": str(number) * 40_000}

    def replay(plugin, model="gpt-5.5"):
        lines = [json.dumps({"timestamp": AT, "type": kind, "payload": payload}) for kind, payload in rollout(model)]
        (tmp_path / "rollout.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (tmp_path / "plugins.py").write_text(PLUGINS, encoding="utf-8")
        arguments = [
            "replay",
            str(tmp_path / "rollout.jsonl"),
            f"--set=codex_plugins={tmp_path / 'plugins.py'}:{plugin}",
        ]
        return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout.splitlines()[-1]

    return replay


def figures(line):
    return [float(figure.replace(",", "")) for figure in re.search(r"about (\S+) .*\$([\d.]+)", line).groups()]


def test_a_steady_rewrite_saves_each_token_once_at_the_full_price_and_then_at_the_cached_one(last_line):
    line = last_line("Steady")
    assert "would have saved" in line and "and saved $" in line and "break" not in line
    worth = prices.cost("gpt-5.5", 1780315200, Usage(input=15_000, cached=10_000))
    assert figures(line) == pytest.approx([15_000, worth], rel=0.01)


def test_a_rewrite_that_breaks_the_prefix_saves_tokens_and_costs_money(last_line):
    line = last_line("Shifting")
    assert re.search(r"would have saved .* and cost \$\S+ \S+ more .* break the prompt cache in 3 turns", line)
    assert figures(line)[0] == pytest.approx(6000, rel=0.01)


def test_it_says_when_there_is_no_price_and_nothing_when_nothing_is_rewritten(last_line):
    assert "$" not in (line := last_line("Steady", "homemade")) and "6 turns whose model has no price" in line
    assert last_line("Allowing").endswith("6 turns replayed against the capture, no findings")
