import pytest

from mitmcodex.testing.caching import PromptCache

ANSWER = {"role": "assistant", "content": "a" * 8000}
FIRST = {"model": "gpt-5.4", "instructions": "i" * 6000, "input": [{"role": "user", "content": "q" * 9000}]}
SECOND = FIRST | {"input": [*FIRST["input"], ANSWER | {"id": "msg_1"}, {"role": "user", "content": "more"}]}


@pytest.mark.parametrize(
    ("both", "second", "pause", "cached"),
    [
        ({}, {}, 0, 5760),
        ({"model": "gpt-5.5"}, {}, 0, 5632),
        ({"model": "gpt-5.6-sol"}, {}, 0, 5120),
        ({}, {"prompt_cache_key": "other"}, 0, 1408),
        ({"instructions": "short"}, {"prompt_cache_key": "other"}, 0, 0),
        ({}, {"reasoning": {"effort": "high"}}, 0, 0),
        ({}, {}, 4000, 0),
    ],
)
def test_the_cache_has_the_last_request_and_its_answer_in_the_models_steps(both, second, pause, cached):
    cache = PromptCache(iter([0, pause]).__next__)
    assert cache.usage("a", FIRST | both, [ANSWER])["input_tokens_details"] == {"cached_tokens": 0}
    assert cache.usage("a", SECOND | both | second, [])["input_tokens_details"] == {"cached_tokens": cached}
