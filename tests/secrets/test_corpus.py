"""The figures in docs/replay.md: secrets that survive, and ordinary lines that get changed."""

import json
from base64 import b64encode

import pytest

from mitmcodex.secrets.finding import GuardScanner, hidden
from mitmcodex.secrets.patterns import KNOWN, TOKENS
from mitmcodex.secrets.restoring import originals, restored
from mitmcodex.secrets.scrubber import Scrubber
from tests.secrets.corpus import ORDINARY, WRAPPINGS, printed, survivors


def scrubbed(*texts):
    (scrubber := Scrubber()).study(document := json.dumps({"texts": texts}).encode())
    return json.loads(scrubber.document(document))["texts"]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_no_secret_survives_and_the_scrubbed_text_matches_the_live_one(wrapping):
    left, missed = [], []
    for text, secrets in (each for seed in range(3) for each in printed(seed)):
        (clean,) = scrubbed(live := WRAPPINGS[wrapping](text, secrets))
        left += [clean] if survivors(secrets, clean) else []
        found = originals([clean], [live])
        missed += [clean] if found is None or restored(clean, found) != live else []
        if "json" in wrapping:
            assert json.loads(clean).keys() == json.loads(live).keys()
    assert (left, missed) == ([], [])


def test_ordinary_lines_stay_for_scrub_and_for_the_guard():
    text = "\n".join(ORDINARY)
    assert scrubbed(text)[0].splitlines() == ORDINARY
    assert [line for line in ORDINARY if scrubbed(line) != [line]] == []
    assert GuardScanner(KNOWN).redact(text, []) == text


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("POSTGRES_PASSWORD: {}", "MyStrongPass"),
        ("password = {}", "BlueSky2024"),
        ("│ DB_PASSWORD │ {} │", "BlueSky2024"),
        ("SECRETS={}", "marmalade7,plumjam9"),
        ("SESSION_ID={}", "k8Jq2mZx7Lw9tQ5z9"),
        ('"password": "{}"', "SuperSecretPassword"),
        ("DB_PASSWORD='{}'", "$uperSecret"),
        ("DB_PASSWORD={}", "/k29dklq1mz"),
        ("    token: {}", "9a08jv." + "c0izixklcxtmnze7"),
    ],
)
def test_a_secret_that_reads_like_code_is_replaced(line, secret):
    assert scrubbed(line.format(secret)) == [line.format("scrubbed-1-secret")]


def test_a_secret_is_replaced_where_it_comes_again_with_no_name_and_in_any_encoding():
    again = "It is p@ss/w0rd!, p%40ss%2Fw0rd%21 or cEBzcy93MHJkIQ==, and marmalade."
    _, clean = scrubbed("DB_PASS=p@ss/w0rd!\nMYSQL_PWD=marmalade", again)
    assert clean == "It is scrubbed-1-secret, scrubbed-3-secret or scrubbed-4-secret, and scrubbed-2-secret."


def test_a_password_that_is_an_everyday_word_is_replaced_only_where_it_is_one():
    assert scrubbed("DB_PASS=postgres\nADMIN_PASS=message", "a message from postgres") == [
        "DB_PASS=scrubbed-1-secret\nADMIN_PASS=scrubbed-2-secret",
        "a message from postgres",
    ]


def test_scrubbing_again_changes_no_numbered_fake():
    once = scrubbed("DB_PASS=marmalade\nredis://:hunter22@cache.corp.test\nPASSWORD='plum jam'")
    assert scrubbed(*once) == once


def test_a_fake_stands_for_one_value_and_for_no_more_words_than_it_had():
    recorded = scrubbed("Log in with DB_PASS=marmalade", "Use marmalade")
    assert originals(recorded, ["Log in with DB_PASS=j@m!", "Use j@m!"]) == {"scrubbed-1-secret": "j@m!"}
    assert originals(recorded, ["Log in with DB_PASS=jam", "Use honey"]) is None
    assert originals(recorded[:1], ["Log in with DB_PASS=marmalade and drop it"]) is None


def test_a_recording_from_before_the_guard_knew_a_form_matches_what_the_guard_now_sends():
    recorded = "tool output: redis://:Ab3dEf6hIj9l@cache"
    assert originals([recorded], [TOKENS.redact(recorded, [])]) == {}
    assert "[REDACTED:url-password]" in TOKENS.redact(recorded, [])


def test_a_word_that_a_guarded_rollout_lacks_matches_any_and_the_rest_must_be_the_same():
    recorded = ["Use [REDACTED] in /home/scrubbed1", "Key:\n[REDACTED] [REDACTED]\n[REDACTED]\nThanks"]
    for word, key in (("[REDACTED:code]", "[REDACTED:private-key]"), ("zebra", "a b\nc")):
        assert originals(recorded, [f"Use {word} in /home/jo", f"Key:\n{key}\nThanks"]) == {"scrubbed1": "jo"}
    assert originals(recorded[:1], ["Use no key in /home/jo"]) is None


@pytest.mark.parametrize("layout", ["test_api_key[ID] PASSED", '"api_key": {\n  "ID": 1}', 'password = ""\nID\n'])
def test_an_id_that_follows_a_secrets_name_and_is_not_its_value_stays(layout):
    text = layout.replace("ID", "550e8400-e29b-41d4-a716-446655440000")
    assert GuardScanner(KNOWN).redact(text, []) == hidden(text) == text


def test_what_a_guard_took_out_is_not_shown_as_hidden():
    assert hidden("DB_PASS=[REDACTED:mine] API_KEY=Ab3dEf6hIj9l") == "DB_PASS=[REDACTED:mine] API_KEY=[hidden:secret]"


RANDOM = "Ab3dEf6hIj9lMn2pQr5tUv8xYz1bCd4fGh7j" * 2
PEM = b"-----BEGIN %b PRIVATE" + b" KEY-----\n" + RANDOM.encode()
FOR_THE_GUARD = [
    ("stripe-webhook-secret", f"whsec_{RANDOM}"),
    ("google-access-token", f"ya29.{RANDOM}"),
    ("google-client-secret", f"GOCSPX-{RANDOM}"),
    ("slack-app-token", f"xapp-1-{RANDOM}"),
    ("gitlab-runner-token", f"glrt-{RANDOM}"),
    ("sendgrid-key", f"SG.{RANDOM[:22]}.{RANDOM[:43]}"),
    ("digitalocean-token", f"dop_v1_{RANDOM.encode().hex()[:64]}"),
    ("docker-token", f"dckr_pat_{RANDOM}"),
    ("vault-token", f"hvs.{RANDOM}"),
    ("shopify-token", f"shpat_{RANDOM.encode().hex()[:32]}"),
    ("groq-key", f"gsk_{RANDOM}"),
    ("xai-key", f"xai-{RANDOM}"),
    *(
        ("base64-private-key", b64encode(PEM % name).decode())
        for name in (b"RSA", b"EC", b"DSA", b"OPENSSH", b"ENCRYPTED")
    ),
    ("base64-private-key", b64encode(PEM.replace(b"%b ", b"")).decode()),
    ("age-key", f"AGE-SECRET-KEY-1{RANDOM[:58].upper()}"),
    ("azure-key", f"AccountKey={RANDOM}=="),
    ("slack-webhook", f"hooks.slack.com/services/T0000/B0000/{RANDOM}"),
    ("discord-webhook", f"discord.com/api/webhooks/1234567/{RANDOM}"),
    ("teams-webhook", f"corp.webhook.office.com/webhookb2/{RANDOM}"),
    ("telegram-token", f"api.telegram.org/bot1234567:{RANDOM}"),
    ("authorization", f"Authorization: Token {RANDOM}"),
    ("authorization", f"(b'authorization', b'Bearer {RANDOM}')"),
    ("authorization-variable", f"extraheader=AUTHORIZATION: basic {RANDOM}"),
    ("url-password", f"redis://:{RANDOM}@cache"),
    ("secret-variable", f'JWT_SECRET="{RANDOM}"'),
]


@pytest.mark.parametrize(("kind", "text"), FOR_THE_GUARD, ids=[kind for kind, _ in FOR_THE_GUARD])
def test_the_guard_and_scrub_both_find_what_cannot_be_code(kind, text):
    kinds, (clean,) = [], scrubbed(text)
    assert (survivors([text[-20:-7]], TOKENS.redact(text, kinds) + clean, 9), kinds) == ([], [kind])
    assert restored(clean, originals([clean], [text])) == text


@pytest.mark.parametrize(
    ("line", "fake", "live"),
    [
        ("HEROKU_API_KEY={}", "b91c177d-f63a-da66-90f7-439a5aaaf806", "b71e758e-a66d-dd84-43b2-314a5dccd372"),
        ("redis://:{}@cache:6379/0", "eszycidpyo*P6zGD7", "namadamafo*Q3uXU7"),
        ("app --db-password={} --port 80", "eszycidpyo@puMzg1", "nenazanale@uhXwo7"),
    ],
)
def test_a_stored_fake_with_the_form_of_its_password_still_stands_for_it(line, fake, live):
    assert originals([line.format(fake)], [line.format(live)]) == {fake: live}
