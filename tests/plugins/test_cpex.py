"""Against the real CPEX and its PII filter."""

import importlib.util

import pytest

from mitmcodex.plugins.loading import PluginConfigError
from tests.plugins.support import call, configured, ran, run, stream_of, user
from tests.support import EXAMPLES, need

YAML = (EXAMPLES / "cpex.yaml").read_text(encoding="utf-8")
EMAIL = "someone@example.com"


@pytest.fixture
async def load(tmp_path):
    need("cpex-pii-filter", importlib.util.find_spec("cpex_pii_filter"))
    chains = []

    def with_yaml(text):
        if text is not None:
            (tmp_path / "cpex.yaml").write_text(text, encoding="utf-16")
        chains.append(configured(tmp_path, "[cpex]\nconfig = 'cpex.yaml'"))
        return chains[-1]

    yield with_yaml
    for chain in chains:
        await chain.aclose()


async def test_messages_and_outputs_are_masked_however_long(load):
    filler = "a line of no interest\n" * 50_000
    result = await run(load(YAML), [user(f"Mail {EMAIL}"), *ran(1, filler + EMAIL), user("\ud83d 127.0.0.1")])
    assert result.sent["input"] == [user("Mail [REDACTED]"), *ran(1, filler + "[REDACTED]"), user("\ud83d 127.0.0.1")]


async def test_an_output_of_an_unknown_kind_is_masked(load):
    output = {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": EMAIL}]}
    assert (await run(load(YAML), [output])).sent["input"] == [{**output, "output": [{"stdout": "[REDACTED]"}]}]


async def test_a_violation_denies_a_request_or_a_call(load):
    chain = load(YAML.replace("detection: false", "detection: true").replace("hooks: [", "hooks: [tool_pre_invoke, "))
    assert not (await run(chain, [user("hi")], stream_of(call(1)))).denial
    for result in await run(chain, [user(EMAIL)]), await run(chain, [user("hi")], stream_of(call(1, f"mail {EMAIL}"))):
        assert "PII_DETECTED" in result.denial and EMAIL not in result.denial


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("", "loads no plugin"),
        (YAML.replace("PIIFilterPlugin", "Misspelt"), "CPEX cannot load pii"),
        (YAML.replace("sequential", "disabled"), "loads no plugin"),
        (YAML.replace("prompt_pre_fetch, tool_post_invoke", "prompt_post_fetch"), "loads no plugin"),
        ("plugins: [", "cpex cannot start"),
    ],
    ids=range(6),
)
async def test_a_config_that_loads_nothing_is_an_error(load, text, message):
    with pytest.raises(PluginConfigError, match=message):
        load(text)


@pytest.mark.parametrize("blocks", ["false", "true"])
async def test_what_it_masks_or_blocks_is_not_kept(load, blocks):
    chain = load(YAML.replace("detection: false", f"detection: {blocks}"))
    turn = (await run(chain, [user("Hello"), user(f"Mail {EMAIL}")])).turn
    assert EMAIL.encode() in turn.frame and b"Hello" in turn.kept.frame
    assert EMAIL.encode() not in turn.kept.frame + turn.kept.sent.body + turn.kept.request.body
