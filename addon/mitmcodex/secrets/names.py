"""Judge what a name says of its value, and whether a value can be a secret at all."""

import enum
import re
from functools import lru_cache


class Claim(enum.IntEnum):
    """What a name says of its value."""

    NOTHING = 0
    PERHAPS = 1
    """A name such as `key` or `token`, which mean other things too. Only a random-looking value is a secret."""
    KEY = 2
    """A name such as `api_key`. Any value of some length is a secret."""
    PASSWORD = 3


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_HINT = re.compile(r"pass|pw|secret|token|key|cred|auth|salt|pepper|sig|sess|sid|psk|pat|pin|otp|jwt|bearer|seed|mnem")
_PASSWORD = re.compile(
    r"\w*(?:password|passwd|passphrase|passcode|secret)|(?:require|store|key|db|ssh|admin|root|user|smtp|pg)?pass"
    r"|(?:db|root|bind|admin)?pwd?|masterauth|psk|mnemonic"
)
_KEY = re.compile(r"(?:api|secret|access|private|auth|account|app|master|license)(?:key|token)|(?:php|j)sess(?:ion)?id")
_PERHAPS = re.compile(
    r"\w*(?:token|key)|(?:token|key|secret|password)s|cred(?:ential)?s?|o?auth|sig|signature|jwt|sid|pat"
)
_IN_CAPITALS = _words("token auth credential credentials creds salt pepper otp bearer secrets passwords")
"""These name a secret in a variable of the environment, and seldom in source code."""
_TRAILING = _words(
    "base value val b hex data raw plain plaintext text string str encoded prod production dev development staging "
    "test live local old new current previous primary secondary backup confirm confirmation v ro rw"
)
_SECRET_USES = _words(
    "api secret private priv access encryption encrypt decryption crypto cipher aes hmac signing sign master license "
    "licence app application account auth client session ssh deploy shared preshared subscription service admin "
    "refresh bearer authorization bot oauth security jwt webhook unseal recovery consumer fernet "
    "csrf xsrf personal vault role root"
)
_PUBLIC_USES = _words(
    "public pub publishable cache idempotency primary foreign sort partition hash row object gpg host site page next "
    "continuation pagination cancellation cancel sync websocket routing i18n lookup project"
)
_NO_PASSWORDS = _words(
    "no has is use ask show hide need needs require requires allow skip first second last single multi one two render "
    "compiler tests should must num max min old"
)
EVERYDAY = _words(
    "true false yes no on off none null nil undefined empty unset not required optional default enabled disabled auto "
    "string str text int integer number bool boolean bytes any unknown object array list dict value values data input "
    "name self this new await async function lambda return result args argument arguments option options flag file "
    "path env prompt stdin hidden masked redacted sensitive provided missing invalid incorrect wrong expired changed "
    "reset the a an to is and or for if in of with as from when that will can must should was are be by it you your "
    "password passwd pass pwd secret token key test testing example changeme admin root user username guest postgres "
    "mysql redis mongo rabbitmq docker minio elastic localhost development production database ok passed failed "
    "skipped message assistant developer system content output response reasoning completed status summary "
    "description parameters properties strict stream model error include omit basic bearer digest plain always never "
    "inherit"
)
"""Words of prose, of code and of the protocol, and the passwords that every tutorial has."""

_PLACEHOLDER = re.compile(
    r"""(?ix)
      \$(?: [{(].* | (?-i:[A-Z_][A-Z\d_]*|[a-z_]+[A-Za-z_]*)(?:[/.:\[-].*)? | \d )  # a shell's variable
    | \$?\{.*\} | \{[{%].* | <.*> | <[%?<].* | %\(?\w*\)?[sdrv%] | \#\{.* | !(?:ref|sub|vault|secret)\b.*  # a template
    | \[[\w :-]*\]? | .*\[(?:redacted|hidden|masked).* | \W+ | [x*.•0_-]+ | .*(?:\*{3}|\.{3}|…|x{6}).*  # blanked out
    | redacted | data\+omitted | 0{8}-0{4}-.* | scrubbed-\d+-[a-z]+
    | (?:your|insert|replace)[ _-].* | .*[_-]here  # to be filled in
    | true | false | yes | no | on | off | none | null | nil | undefined | 0x[\da-f]{1,16} | __\w+__  # a constant
    | /(?-i:[a-z.][a-z\d_.-]*|Users|Volumes)(?:/[\w.@ -]*)* | (?:~|\.\.?)/.* | [a-z]:\\.*  # a path
    | [a-z][a-z+]*://.* | [\w./-]+\.(?:pem|key|json|txt|crt|ya?ml|p12|env)
    """
)
_SIZED = re.compile(r"(?i)(?:int|float|base|bytes|sha|aes|utf)\d+(?:[a-z]|$)")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_MENTION = re.compile(r"(?i)pass(?:word|wd|phrase)?s?|pwd|secrets?|tokens?|(?:api)?keys?|cred(?:ential)?s?|o?auth\w*")


@lru_cache(maxsize=16384)
def claim_of(name: str) -> Claim:
    if not _HINT.search(name.lower()):
        return Claim.NOTHING
    words = [word.lower() for word in _WORD.findall(name)]
    while words[1:] and words[-1] in _TRAILING:
        words.pop()
    before, last = ["", "", *words][-2:]
    if _PASSWORD.fullmatch(last):
        if before in _NO_PASSWORDS and (before != "old" or last == "pwd"):
            return Claim.NOTHING
        return Claim.PERHAPS if name in ("PASS", "Pass", "PWD") else Claim.PASSWORD
    if (before in _PUBLIC_USES and last in ("key", "token")) or last in ("pubkey", "publickey"):
        return Claim.NOTHING
    if _KEY.fullmatch(last) or (last in ("key", "token") and before in _SECRET_USES) or name.endswith("_auth"):
        return Claim.KEY
    if last in _IN_CAPITALS and name.isupper():
        return Claim.KEY
    if _PERHAPS.fullmatch(last) or last in _IN_CAPITALS or words[-1:] == ["sessionid"] or name == "SESSION_ID":
        return Claim.PERHAPS
    return Claim.PERHAPS if name.isupper() and _names_a_variant(words) else Claim.NOTHING


def _names_a_variant(words: list[str]) -> bool:
    """Whether the words name one secret of several, as `API_KEY_STRIPE` does and `SECRET_KEY_ID` does not."""
    is_about_it = words[-1] in _words("id arn name hash sha digest file path url version fingerprint sock")
    return not is_about_it and any(word in ("password", "secret", "token", "key") for word in words)


def is_placeholder(value: str) -> bool:
    """Tell whether the value stands for a secret or says where one is, as `$TOKEN`, `****` and a path do."""
    return bool(_PLACEHOLDER.fullmatch(value[:300]))


def looks_random(value: str) -> bool:
    """Tell a generated value from an identifier, whose words are longer than the runs of one kind of character."""
    if len(value) < 8 or not re.fullmatch(r"[\w.~+/=%:|!@#$^&*-]+", value, re.ASCII):
        return False
    if re.fullmatch(r"(?i)(?=.*\d)(?=.*[a-f])[\da-f-]{16,}|(?-i:[a-z]{20,})", value):
        return True
    pieces = max(map(_PIECE.findall, re.split(r"[._:-]", value)), key=len)
    letters = sum(map(len, pieces))
    if any(map(str.isdigit, pieces)):
        return len(pieces) >= 5 and letters / len(pieces) < (3.3 if letters < 24 else 4.5)
    return len(pieces) >= 6 and letters / len(pieces) < 3


def looks_generated(value: str) -> bool:
    """Tell a long random value from a long name with a number in it, such as `OAuth2PasswordRequestForm`."""
    pieces = _PIECE.findall(value)
    is_chopped = sum(map(len, pieces)) < 3 * len(pieces) or re.fullmatch(r"(?=.*\d)[\da-fA-F-]+", value)
    return len(value) >= 16 and bool(is_chopped) and looks_random(value)


def looks_made_up(value: str) -> bool:
    """Tell whether the value reads like a password and like no name, path or version, as `Plumjam42!` does."""
    if not re.fullmatch(r"(?=.*[A-Za-z]{2})(?=.*\d)[A-Za-z\d!@#$%^&*+=?~]{8,}", value):
        return False
    is_chopped = len(value) < 2.5 * len(_PIECE.findall(value))
    return is_chopped or bool(re.search(r"[!@#$%^&*?]|[A-Za-z]{3}[a-z]\d\d", value) and not _SIZED.search(value))


def fits(value: str, claim: Claim) -> bool:
    """Tell whether the value is long or random enough for what its name claims."""
    if claim is Claim.PERHAPS:
        return looks_random(value)
    return len(value) >= (4 if claim is Claim.PASSWORD else 8)


def is_literal_secret(value: str, claim: Claim) -> bool:
    """Judge a value where source code or prose may stand too, so that a word about a secret is none."""
    is_sentence = " " in value and (value[0] == " " or any(word in EVERYDAY for word in value.lower().split()))
    is_template = re.search(r"\$?\{[\w.\[\]()]*\}|(?<![A-Za-z\d])%s|%s(?![A-Za-z\d])|\$\(", value)
    return fits(value, claim) and not (value.lower() in EVERYDAY or is_label(value) or is_sentence or is_template)


def is_label(value: str) -> bool:
    """Tell whether the value is words about a secret, as `Enter your password` and `db_password` are."""
    is_words = re.fullmatch(r"[A-Za-z_ .:,'?/-]+", value) and not looks_random(value)
    return bool(is_words) and any(map(_MENTION.fullmatch, _PIECE.findall(value)))
