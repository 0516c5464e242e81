import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.protocol.events import Event
from mitmcodex.secrets.patterns import masked
from mitmcodex.secrets.restoring import originals, restored
from mitmcodex.secrets.scrubber import Scrubber

BODY = "Ab3dEf6hIj9lMn2pQr5tUv8xYz1bCd4fGh7j"
TOKENS = [
    f"sk-{BODY}",
    f"sk-ant-{BODY}",
    f"ghp_{BODY}",
    f"github_pat_{BODY}",
    f"AKIA{BODY[:16].upper()}",
    f"AIza{BODY[:35]}",
    f"xoxb-1{BODY}",
    f"sk_live_{BODY}",
    f"aws_secret_access_key = {BODY}/+ab",
    f"-----BEGIN PRIVATE KEY-----\n{BODY * 2}\n-----END PRIVATE KEY-----",
]


@pytest.mark.parametrize("token", TOKENS)
def test_a_fake_has_the_form_of_its_token(token):
    fake = Scrubber().text(token)
    assert BODY[:6].lower() not in fake.lower()
    assert (len(fake), masked(fake)) == (len(token), masked(token))


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("a@b.io, c@d.io, a@b.io.", "scrubbed1@example.com, scrubbed2@example.com, scrubbed1@example.com."),
        (r"to:\nnina@b.io nina@b.io", r"to:\nscrubbed1@example.com scrubbed1@example.com"),
        ("/home/jo/x file:///Users/jo.", "/home/scrubbed1/x file:///Users/scrubbed1."),
        (r"C:\Users\Jo Doe\x C:\\Users\\Jo Doe\\x", r"C:\Users\scrubbed1\x C:\\Users\\scrubbed1\\x"),
        (r"/mnt/c/Users/j\u00f6rg/x \/home\/jo", r"/mnt/c/Users/scrubbed1/x \/home\/scrubbed2"),
        ("git@github.com:a/b logo@2x.png react@18.2.0 example.com/home/index /root/child", None),
    ],
)
def test_emails_and_homes(text, scrubbed):
    assert Scrubber().text(text) == (scrubbed or text)


def test_what_a_header_shows_to_be_private_is_replaced_everywhere():
    scrubber, account = Scrubber(), "3f2a9c1e-77aa-4b0c-9d11-5e6f7a8b9c0d"
    scrubber.study_header("chatgpt-account-id", account)
    scrubber.study_header("cookie", "theme=dark; session=opaque-session-value")
    fake = scrubber.header(b"ChatGPT-Account-Id", account.encode()).decode()
    assert re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", fake) and fake != account
    assert scrubber.text(f"dark {account}") == f"dark {fake}"
    assert "opaque" not in scrubber.text("it was opaque-session-value")
    assert b"dark" not in scrubber.header(b"cookie", b"theme=dark")


def test_json_keeps_its_other_bytes():
    scrubbed = Scrubber().document(rb'{"n": 1e999, "a": "\u00e9\ud83d", "b": "jo\u0040b.io"}')
    assert scrubbed == rb'{"n": 1e999, "a": "\u00e9\ud83d", "b": "scrubbed1@example.com"}'


def deltas(*pieces):
    return [Event.make("response.output_text.delta", item_id="msg_1", delta=piece) for piece in pieces]


@given(st.lists(st.integers(0, 70), max_size=8))
def test_deltas_add_up_to_the_scrubbed_text_wherever_they_are_split(cuts):
    text, scrubber = f"Use {TOKENS[0]}, jo@corp.test said", Scrubber()
    bounds = [0, *sorted(cuts), len(text)]
    stream = deltas(*(text[start:end] for start, end in pairwise(bounds)))
    assert "".join(json.loads(event.data)["delta"] for event in scrubber.stream(stream)) == scrubber.text(text)


@given(st.lists(st.integers(0, 50), max_size=8))
def test_a_password_is_found_in_deltas_that_split_its_name_too(cuts):
    text = "Set DB_PASS=marmalade, then --token Ab3dEf6hIj9l."
    stream = deltas(*(text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])))
    joined = "".join(json.loads(event.data)["delta"] for event in Scrubber().stream(stream))
    assert joined.startswith("Set DB_PASS=scrubbed-1-secret, then --token scrubbed-2-secret")


def test_a_secret_that_an_interrupt_cut_off_is_replaced():
    scrubber = Scrubber()
    scrubber.study(TOKENS[0].encode())
    assert BODY[:4].encode() not in next(scrubber.stream(deltas(TOKENS[0][:15]))).data


@pytest.mark.parametrize(
    "line",
    [
        "DATABASE_URL=postgres://app:{}@localhost/db",
        "curl -H 'Authorization: Bearer {}' localhost",
        "SLACK_BOT_TOKEN={}",
        'SECRET_KEY = "{}"',
        "password: '{}'",
        "db:\n  password: {}\n  port: 5432",
        "SECRET_KEY = {}",
        "TOKEN={}",
        '{{"accessToken": "{}"}}',
        "curl -H 'X-Api-Key: {}' localhost",
        "Authorization: Basic {}",
        "//registry.example/:_authToken={}",
        "mysql --password {}",
        "DB_PASSWD={}",
    ],
)
def test_a_secret_is_known_by_its_place(line):
    scrubber, document = Scrubber(), json.dumps({"output": line.format("x7Kq2mZp9w"), "later": "x7Kq2mZp9w"}).encode()
    scrubber.study(document)
    assert b"x7Kq2mZp9w" not in scrubber.document(document)


def test_code_that_names_a_secret_stays():
    scrubber = Scrubber()
    code = (
        "access_token: Base64String; password = sha256sum; a bearer token-based login\n"
        "secret: Uint8Array\ntoken = sha256_digest\ntoken = self.oauth2\nlex(token=b64decode(x))\ntoken: 12345678\n"
    )
    scrubber.study(code.encode())
    assert scrubber.text(code) == code


@pytest.mark.parametrize("ascii_only", [True, False])
def test_the_users_texts_are_found_in_a_calls_arguments(ascii_only):
    scrubber = Scrubber(['tan"gerine'], {"D:\\Jörg": "E:\\work"})
    arguments = json.dumps({"cmd": 'D:\\Jörg tan"gerine'}, ensure_ascii=ascii_only)
    scrubbed = json.loads(scrubber.document(json.dumps({"arguments": arguments}).encode()))
    assert json.loads(scrubbed["arguments"])["cmd"] == "E:\\work " + scrubber.text('tan"gerine')
    assert "gerine" not in scrubbed["arguments"]


@pytest.mark.parametrize(
    "line",
    [
        "SECRET_KEY=0f3a9c41d7be55a0",
        'user_id="12345678"',
        'workspace_id: "01a2ac70-e81c-73c3-9a5c-f840ff1dc5dc"',
        "PASSWORD=hunter22",
        "PASSWORD=Tr0ub4dor!and@more",
        "Authorization: Basic dXNlcjE6aHVudGVyMjI=",
        "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQ+/IBADANBg" * 4 + "\n-----END PRIVATE KEY-----",
    ],
)
def test_a_fake_with_no_room_for_the_mark_still_stands_for_the_live_value(line):
    live = [f"tool output: {line}\nby bob@corp.test", f"assistant: It has {line}"]
    (scrubber := Scrubber()).study(json.dumps(live).encode())
    recorded = list(map(scrubber.text, live))
    assert line not in recorded[0]
    found = originals(recorded, live)
    assert found and restored(recorded[1], found) == live[1]


def test_a_value_that_is_no_fake_stands_for_nothing_else():
    assert originals(['user_id="12345678"'], ['user_id="12345679"']) is None


def test_a_password_does_not_end_at_its_first_sign():
    (scrubber := Scrubber()).study(line := b'{"password": "Tr0ub4dor!tangerine#"}')
    assert b"tangerine" not in scrubber.document(line)
