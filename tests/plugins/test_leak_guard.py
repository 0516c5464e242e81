import base64
import json

import pytest

from mitmcodex.conversation.turn import Turn
from mitmcodex.plugins import try_plugin
from mitmcodex.plugins.builtin.leak_guard import LeakGuard
from mitmcodex.protocol.routes import Route
from tests.plugins.support import KEY, SEARCH, call, chain_of, configured, ran, run, run_turn, user

# Made up, and put together here so that no scanner takes this file for a leak.
RANDOM = "aB3dE6gH9j" * 10
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
SAMPLES = {
    "anthropic-key": "sk-ant-api03-" + RANDOM,
    "openai-key": KEY,
    "github-token": "ghp_" + RANDOM[:36],
    "github-pat": "github_pat_" + RANDOM[:82],
    "gitlab-token": "glpat-" + RANDOM[:20],
    "aws-key-id": "AKIA" + RANDOM[:16].upper(),
    "aws-session-key-id": "ASIA" + RANDOM[:16].upper(),
    "aws-secret": "aws_secret_access_key = " + RANDOM[:40],
    "aws-secret-field": '"SecretAccessKey": "' + RANDOM[:40],
    "aws-secret-variable": "AWS_SECRET_ACCESS_KEY=" + RANDOM[:40],
    "google-key": "AIza" + RANDOM[:35],
    "slack-token": "xoxb-123456-" + RANDOM[:24],
    "stripe-key": "sk_live_" + RANDOM[:24],
    "stripe-restricted-key": "rk_live_" + RANDOM[:24],
    "refresh-token": f'"refresh_token": "rt_{RANDOM[:43]}.{RANDOM[:43]}',
    "npm-token": "npm_" + RANDOM[:36],
    "pypi-token": "pypi-AgE" + RANDOM,
    "huggingface-token": "hf_" + RANDOM[:34],
    "jwt": f"eyJ{RANDOM[:20]}.eyJ{RANDOM}.{RANDOM}",
    "private-key": f"{BEGIN}\n{RANDOM[:64]}\naB3d==\n{END}",
    "stripe-webhook-secret": "whsec_" + RANDOM[:32],
    "google-access-token": "ya29." + RANDOM,
    "google-client-secret": "GOCSPX-" + RANDOM[:28],
    "slack-app-token": "xapp-1-" + RANDOM[:40],
    "gitlab-runner-token": "glrt-" + RANDOM[:20],
    "sendgrid-key": f"SG.{RANDOM[:22]}.{RANDOM[:43]}",
    "digitalocean-token": "dop_v1_" + RANDOM[:64].lower(),
    "docker-token": "dckr_pat_" + RANDOM[:27],
    "vault-token": "hvs." + RANDOM[:24],
    "shopify-token": "shpat_" + RANDOM[:32].lower(),
    "groq-key": "gsk_" + RANDOM[:52],
    "xai-key": "xai-" + RANDOM[:80],
    "base64-private-key": base64.b64encode(f"{BEGIN}\n{RANDOM}\n{END}".encode()).decode(),
    "age-key": "AGE-SECRET-KEY-1" + RANDOM[:58].upper(),
    "azure-key": f"AccountKey={RANDOM[:86]}==",
    "slack-webhook": "https://hooks.slack.com/services/T01/B01/" + RANDOM[:24],
    "discord-webhook": "https://discord.com/api/webhooks/1234567890/" + RANDOM[:68],
    "teams-webhook": "https://example.webhook.office.com/webhookb2/" + RANDOM,
    "telegram-token": "https://api.telegram.org/bot12345678:" + RANDOM[:35],
    "authorization": "Authorization: Bearer " + RANDOM[:40],
    "url-password": f"postgres://app:{RANDOM[:20]}@",
    "secret-variable": "DB_PASSWORD=" + RANDOM[:32],
}
MASK = "[REDACTED:openai-key]"


def redacted(text, **settings):
    return try_plugin(LeakGuard(**settings), text).items[0].text


@pytest.mark.parametrize("kind", SAMPLES)
def test_each_known_kind_is_redacted(kind):
    text = redacted(f"before {SAMPLES[kind]} after")
    assert text.startswith("before ") and text.endswith((f"[REDACTED:{kind}] after", f"[REDACTED:{kind}]@ after"))
    assert "ab3d" not in text.lower()
    assert "ab3d" not in redacted(json.dumps(json.dumps(SAMPLES[kind]))).lower()


@pytest.mark.parametrize(
    "before", ["", "\n", "\\n", "KEY_", "key%3D", "key%3d", "\\u003e", "\x1b[01;31m\x1b[K", "密钥", "\ud83d"]
)
def test_a_key_is_found_after(before):
    assert redacted(before + KEY) == before + MASK


@pytest.mark.parametrize("encode", [str, json.dumps])
@pytest.mark.parametrize("ending", [[], [END]])
@pytest.mark.parametrize("margin", ["-", "+", "     2\t", "/home/someone/projects/acme/deploy/secrets/key.pem-2-"])
def test_a_private_key_is_found_in_a_diff_or_a_listing(margin, ending, encode):
    lines = "".join(f"{margin}{line}\n" for line in [BEGIN, RANDOM[:64], RANDOM[:64], *ending])
    assert redacted(encode(lines + "next")) == encode(f"{margin}[REDACTED:private-key]\nnext")


def test_a_private_key_that_is_cut_short_is_found():
    assert redacted(f"{BEGIN}\r\n{RANDOM[:64]}\r\n{RANDOM[:64]}\n[cut]") == "[REDACTED:private-key]\n[cut]"


@pytest.mark.parametrize(
    "text",
    [
        "task-" + RANDOM,
        "sk-learn-is-a-library-for-machine-learning",
        f"if '{BEGIN}' in text: end = '{END}'",
        "aws_secret_access_key = readTheSecretAccessKeyFromTheEnvironmentOrProfile()",
        "refresh_token = response.oauth2RefreshTokenValue",
        '{"refresh_token": "test-refresh-token-number-1"}',
    ],
)
def test_lookalikes_pass(text):
    assert redacted(text) == text


@pytest.mark.parametrize(
    "line",
    ["MYSQL_PWD={}", "db_password: {}", '"password": "{}"', "X-Api-Key: {}", "SMTP_\x1b[01;31mPASSWORD\x1b[m={}"],
)
def test_a_random_value_is_found_by_any_secrets_name(line):
    assert redacted(line.format("k8Jq2!mZx7Lw9tQ5z9")) == line.format("[REDACTED:secret-variable]")


def test_a_key_is_found_through_the_colours_of_grep():
    assert RANDOM[:20] not in redacted(f"\x1b[01;31m\x1b[Kghp_\x1b[m\x1b[K{RANDOM[:36]}")


def test_own_patterns_and_exceptions():
    patterns = {"password": r"password=(?P<secret>\S+)", "nothing": "x*", "overlap": r"E6 and more"}
    assert redacted("password=hunter2 ok", patterns=patterns) == "password=[REDACTED:password] ok"
    assert redacted(f"{KEY} and more!", patterns=patterns) == f"{MASK}!"
    for key in KEY, SAMPLES["stripe-key"], SAMPLES["anthropic-key"]:
        assert redacted(key, allow=[key]) == key


async def test_every_text_is_covered_and_ids_and_sealed_content_are_not_touched():
    def history(secret):
        parts = [{"type": "input_text", "text": secret}, {"type": "encrypted_content", "encrypted_content": KEY}]
        return [
            {"type": "reasoning", "id": KEY, "summary": [{"text": secret}], "encrypted_content": KEY},
            {"type": "custom_tool_call", "call_id": KEY, "name": "exec", "input": secret},
            {"type": "custom_tool_call_output", "call_id": KEY, "output": parts},
            {"role": "user", "content": [{"type": "input_image", "image_url": f"data:image/png;base64,/{KEY}"}]},
            {"type": "tool_search_call", "arguments": {"id": secret}},
            {"type": "image_generation_call", "result": KEY},
            {"type": "from_the_future", "name": {"result": [secret]}},
        ]

    result = await run(chain_of(LeakGuard()), history(KEY), instructions=KEY, prompt_cache_key=KEY)
    assert result.sent["input"] == history(MASK)
    assert (result.sent["instructions"], result.sent["prompt_cache_key"]) == (MASK, KEY)
    assert result.verdicts == [("rewrite", "redacted 6 secrets (openai-key)")]


def test_what_looks_like_an_id_is_text_where_the_keys_are_the_users():
    def fields(secret):
        picture = {"type": "input_image", "image_url": f"data:image/png;base64,/{KEY}"}
        return {"metadata": {"name": secret}, "prompt": {"id": KEY, "variables": {"key_id": secret, "logo": picture}}}

    assert try_plugin(LeakGuard(), **fields(KEY)).body == {"model": "gpt-5.5", "input": [], **fields(MASK)}


def test_arguments_stay_json_whatever_a_pattern_matches():
    (item,) = try_plugin(LeakGuard(patterns={"rest": r"token=.*"}), call(1, 'echo token="a"')).items
    assert json.loads(item.text) == {"cmd": "echo [REDACTED:rest]"}


async def test_deny_names_the_place_and_the_kind_and_never_the_secret():
    result = await run(chain_of(LeakGuard("deny")), ran(1, KEY))
    assert "a tool's output holds 1 secret (openai-key)" in result.denial
    assert KEY[8:20] not in result.denial + repr(result.turn.verdicts)


async def test_sibling_routes_are_covered():
    chain = chain_of(LeakGuard())
    search = await run(chain, KEY, path=SEARCH, commands={"search_query": [{"q": KEY}]})
    assert (search.sent["input"], search.sent["commands"]) == (MASK, {"search_query": [{"q": MASK}]})
    assert (await run(chain, None, path="/v1/images/generations", prompt=KEY)).sent["prompt"] == MASK
    upload = Turn.posted(Route("POST", "/v1/images/edits"), {"content-type": "multipart/x"}, b"\xff\n" + KEY.encode())
    assert "the upload holds 1 secret" in (await run_turn(chain, upload)).denial


async def test_pool_tokens_are_caught_once_known_and_after_they_are_replaced(tmp_path):
    pool = []
    chain, history = configured(tmp_path, "[leak-guard]", pool_secrets=lambda: pool), [user("is opaque-one mine?")]
    assert (await run(chain, history)).sent["input"] == history
    for token in ("opaque-one", "opaque-two"):
        pool[:] = [token]
        assert (await run(chain, history)).sent["input"] == [user("is [REDACTED:pool-token] mine?")]
