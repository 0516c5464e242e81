"""Find secrets that have no form of their own, by what stands around them: assignments, flags, headers and URLs.

The text is a `Reading`, so no pattern here deals with escapes or colours. Every repeat is bounded or possessive.
"""

import re
from collections.abc import Iterator

import attrs

from mitmcodex.secrets.layouts import LINE_BREAK, Span, bridged, columns, values_before_names
from mitmcodex.secrets.names import (
    EVERYDAY,
    Claim,
    claim_of,
    fits,
    is_literal_secret,
    is_placeholder,
    looks_made_up,
    looks_random,
)

_NAME = r"(?<![\w.-])(?P<name>[\w.-]{2,80}+)"
_ASSIGNMENT = re.compile(
    _NAME + r"""(?:(?:["'`]|\*\*)?\]?(?:: ?(?:str|string|String|&str|Final)(?= =))?"""
    r"""(?P<joint>[ \t]{0,40}+(?:=>|[:?]?=(?!=)|:(?:-|\*\*)?)"""
    r"""[ \t]{0,40}+)|(?P<gap>["'],\s{0,40}+|[ \t]{1,40}+(?:\| ++)?|>))?""",
    re.ASCII,
)
_PAIR = re.compile(  # as in Kubernetes, ECS, .NET's and Java's XML
    r"""(?:[Nn]ame|[Kk]ey)["']? ?[:=] ?["']?(?P<name>[\w.:/-]{2,80}+)["']?"""
    rf""",?(?:{LINE_BREAK})?\s{{0,40}}+"""
    r"""(?:"Type": "\w{1,20}",\s{1,40}+)?"""
    r"""["']?(?:Parameter)?[Vv]alue["']? ?[:=] ?"""
)
_ENDS = r"""(?=[\s,;:)\]}>/"'`&|]|\.(?!\w)|\Z)"""
_QUOTED = re.compile(rf"""(?:[bru]|\[\s{{0,40}}+)?(["'`])(?!\1)([^\n]{{1,300}}?|[^\n"'`]++)\1{_ENDS}""")
_JUDGED = 120
"""A value without quotes is judged by so many characters, and only a secret is followed to its end."""
_IN_VALUE = rf"""(?:(?!["'`]{_ENDS}|[;&,][A-Za-z][\w ]{{0,30}}=|</|&&)\S)"""
_BARE = re.compile(rf"""(?!["'`]){_IN_VALUE}{{1,{_JUDGED}}}+""")
_REST = re.compile(f"{_IN_VALUE}*+")
_IN_QUERY = re.compile(rf"""[^\s&#"'`<>)]{{1,{_JUDGED}}}+""")
_TO_QUOTE = re.compile(r"""[^\n"]{1,300}+(?="(?:[,\]]|\s*\]))""")
_PHRASE = re.compile(r"""[A-Za-z]{2,20}+(?: [A-Za-z\d]{2,20}+){1,23}+[!?]?(?=[\r\n"]|\Z)""")
_TO_LINE_END = re.compile(r"""[^\s"'`]{4,300}+(?![^\r\n])""")
_DOLLAR_WORD = re.compile(r"\$[a-z]+[A-Z]\w*").fullmatch
_BLOCK = re.compile(r"[|>][+-]?\r?\n([ ]{1,40}+)(\S[^\r\n]*+(?:\r?\n\1[^\r\n]++){0,200}+)")
_LINE_END = re.compile(r"""[ \t]{0,80}+(?:[\r\n"'`#]|\Z)""")
_CELL_END = re.compile(r"""[ ]{0,80}+(?:[\r\n"|]|\Z)""")
_LINE_START = re.compile(
    r"""(?:^|[\n"]|: |[\w)][:-]\d*:?|\d\t|(?:^|\n)\+|(?:^|[\n"])[<>] )(?P<indent>[ \t]*(?:- )?)(?:export )?\Z"""
)
_IDENTIFIER = re.compile(r"[&*!@$]{0,2}[A-Za-z_][\w$]*(?:(?:\??\.|->|::)[A-Za-z_#][\w$]*)*[!?]?", re.ASCII)
_EXPRESSION = re.compile(
    r"[!&*]?[A-Za-z_$][\w.:?$>-]*(?:[(\[<](?:.*[)\]>,]|[\"'`].*|[\w.]*)|\{)|[(\[{/].*"
    r"|(?:[a-z_.]+|.*\._?\w+|\w+_\w+)[(\[].*|[A-Za-z_.]+(?:[)\]]|[(\[][A-Za-z_\[]{3}).*",
    re.ASCII,
)
_COMPOUND = re.compile(r"(?!.+[@$]\w)(?:[A-Za-z_]+(?:\W+[A-Za-z_]\w*)+|.*_[A-Za-z_]*|_.*)")
_TYPE = re.compile(r"(?:[A-Z][a-z]+\d*){2,}|[A-Z][a-z]+(?:er|or|ing|ble|al)|[a-z]+(?:[A-Z][a-z]+)+|[uif]\d+")
_ANNOTATION = re.compile(r"(?:Secret|Optional|Any|Class|Literal)(?:Str|Bytes|Var|String)?").fullmatch
_SETS = re.compile(r"(?:\bset(?:x|env)?(?: -[a-z]{1,3})?|ENV|config(?: --?\w+)*|login \S+|machine \S+)\s+\Z")
_TAKES_A_WORD = re.compile(r"requirepass|masterauth|rootpw|bindpw|auth_pass")

_WORD = r"""(?:(?P<quote>["'])(?P<quoted>[^\n"']{1,200}+)(?P=quote)|(?P<secret>[^\s"'`-][^\s"'`]{0,200}+))"""
_ARGUMENTS = r"(?:[ \t][^\n|;&]{0,200}?)?[ \t]"
_AUTHORIZATION = (
    r"""["']?\]?(?: ?[:=]|(?<=['"][Aa]uthorization["']),) ?["']?(?:[A-Za-z-]{3,20} )?"""
    r"""(?P<coded>[\w.~+/=:%-]{6,8000}+)(?![(\[{]|"\w)"""
)
# Each entry has a text without which it cannot match. Its group says what the value must be like: a `secret` may be any
# that is no word about one, a `coded` one mixes letters and digits, a `made_up` one reads like a password
# and nothing else, and a `random` one looks generated.
_PLACES = [
    (hint, re.compile(pattern))
    for hint, pattern in (
        ("://", r"""://[^\s/:@"'<>]{0,100}+:(?!\d{1,5}[/?])(?P<secret>[^\s/"<>]{1,300})@(?=[\w\[/$%{-])"""),
        ("://", r"""://[\w.-]{1,100}+:(?!\d{1,5}[/?])(?P<random>[\w+/=]{8,300}+)@"""),
        ("://", r"""://(?P<random>[\w.~%-]{16,300}+)(?::(?:x-oauth-basic)?)?@"""),
        ("://", r"""[Hh][Oo]{2}[Kk][\w"' :=-]{0,20}https?://[^\s"']{1,200}?/(?P<random>[\w-]{16,200}+)"""),
        ("://", r"""hooks/catch/\d{1,12}/(?P<secret>\w{5,200}+)"""),
        ("token", r"""token:? ["']?(?P<secret>[a-z\d]{6}\.[a-z\d]{16})\b"""),  # Kubernetes' bootstrap token
        ("_test_", r"""k_test_(?<=[sr]k_test_)(?P<secret>[A-Za-z\d]{16,200}+)"""),
        ("code=", r"""code=(?<=[?&]code=)(?P<random>[\w.~/%=-]{16,2000}+)"""),
        ("Digest ", r"""response="(?P<random>[0-9a-f]{32,64}+)"""),
        ("", r"""uthorization: (?:Bearer|Token|Basic) (?P<secret>[\w.~+/=-]{6,8000}+)(?![(\[{])"""),
        ("", r"""[Aa]uth=?\(["'][^\s"']{1,64}+["'], ?["'](?P<secret>[^\n"']{1,200}+)["']\)"""),
        ("", rf"""echo (?:-n )?{_WORD} ?\| ?(?=sudo -S|[^\n|]{{0,100}}(?:--password-stdin|--with-token))"""),
        ("", r"""echo ["']?[\w.-]{1,64}+:(?P<secret>[^\s"']{1,200}+)["']? ?\| ?(?:sudo )?chpasswd"""),
        ("://", r"""hooks?[./][^\s"']{0,200}?(?<=/)(?P<random>[\w-]{16,200}+)"""),
        ("@tcp(", r"""(?<![\w.-])[\w.-]{1,64}+:(?P<secret>[^\s"']{1,200}?)@tcp\("""),
        (":oracle:", r"""jdbc:oracle:\w{1,10}:\w{1,64}/(?P<secret>[^\s"'@]{1,200}+)@"""),
        ("", "uthorization" + _AUTHORIZATION),
        ("", "UTHORIZATION" + _AUTHORIZATION),
        ("", r"""(?:Bearer|bearer|Basic) (?P<random>[\w.~+/=-]{8,8000}+)"""),
        ("", rf"""(?:mysql|mariadb)[a-z-]{{0,10}}{_ARGUMENTS}-p{_WORD}"""),
        ("", rf"""(?:sshpass|mongo[a-z]{{0,8}}|(?:docker|podman|az|oc|registry) login){_ARGUMENTS}-p ?{_WORD}"""),
        ("", r""" (?:-u|--user(?:name)?) \S{1,64}+ -p ["']?(?P<made_up>[^\s"']{1,200}+)"""),
        ("", r"""(?:add_user|change_password|config http-basic\.[\w-]{1,64}+) [\w.@-]{1,64}+ """
         r"""["']?(?P<made_up>[^\s"']{1,200}+)"""),
        ("", r"""(?:sqlplus|expdp|impdp) (?:-\w )?\w{1,64}+/(?P<secret>[^\s"'@]{1,200}+)"""),
        ("", r"""ConvertTo-SecureString (?:-String )?["'](?P<secret>[^\n"']{1,200}+)["']"""),
        ("", r"""assword (?:\w{1,20} ){0,3}for [^\n]{1,100}?:\s{1,10}+(?P<made_up>[^\s"]{1,200}+)(?![^\r\n"])"""),
        ("", r"""(?:[Pp]assword|PASSWORD|Credential|login\()[^\n]{0,80}?["']"""
         r"""(?P<made_up>(?=[^\s"']{0,60}?[A-Z!@#])(?=[^\s"']{0,60}?\d)[^\s"']{8,60}+)["']\)"""),
        ("", rf"""redis-cli{_ARGUMENTS}-a {_WORD}"""),
        ("", rf"""ldap[a-z]{{3,8}}{_ARGUMENTS}-w {_WORD}"""),
        ("", rf"""(?:sqlcmd|zip|mosquitto_[ps]ub){_ARGUMENTS}-P {_WORD}"""),
        ("", rf"""htpasswd -[a-zA-Z]{{0,4}}b[a-zA-Z]{{0,4}} \S{{1,200}}+ \S{{1,64}}+ {_WORD}"""),
        ("curl", r""" (?:-[a-zA-Z]{0,4}[uU] ?|--(?:proxy-)?user[ =])["']?[\w.@-]{0,64}+:"""
         r"""(?P<secret>[^\s"'`]{1,200}+)"""),
        ("curl", r""" (?:-u ?|--user[ =])["']?(?P<random>[\w.-]{16,200}+):"""),
        ("", rf"""pass(?:in|out|word)? pass:{_WORD}"""),
        ("", r"""(?:IDENTIFIED (?:WITH \w{1,40} )?BY|identified by|PASSWORD|with password) """
         r"""'(?P<secret>[^\n']{1,200}+)'"""),
        ("", r"""\n[\w.*-]{1,100}+:(?:\d{4,5}|\*):[\w*-]{1,64}+:[\w*-]{1,64}+:"""  # .pgpass
         r"""(?P<secret>[^\s":]{4,200}+)(?![^\r\n"])"""),
        ("", r"""(?:assword|assphrase|API key|api key|token|secret) (?:for \S{1,64} )?is(?: |:\s{1,8}+)[`"'*]{0,2}"""
         r"""(?!(?:base|sha|utf|md)\d)(?P<coded>[^\s`"'*]{5,200}[^\s`"'*.,;)])"""),
    )
]  # fmt: skip
_COOKIES = re.compile(
    r"""(?:(?P<one>[Ss]et-[Cc]ookie)|[Cc]ookie|COOKIE| -b)["']?(?: ?[:=] ?| (?=["'])|(?<=--cookie) )\[?["']?"""
    r"""(?P<jar>[\w.%-]{1,100}+=(?:(?<==)"[\w.%+/=|:-]++"|[^\r\n"'`]){1,8000}+)"""
)
_COOKIE = re.compile(r"(?:^|; ?)[\w.%-]+=\"?([^;\s\"]{6,})")
_COOKIE_FILE = re.compile(r"\t(?:TRUE|FALSE)\t\d{1,12}\t[^\t\n]{1,100}\t([^\s\"]{6,4000}+)")


@attrs.frozen(kw_only=True)
class _Place:
    """Where an assignment stands."""

    joint: str
    starts_line: bool
    is_indented: bool
    ends_line: bool
    is_argument: bool
    is_attribute: bool


def spelled_secrets(text: str) -> Iterator[Span]:
    for span in (*named_secrets(text), *_placed(text), *_cookies(text), *values_before_names(text), *columns(text)):
        if not _stands_for_one(text, span):
            yield span


def _stands_for_one(text: str, span: Span) -> bool:
    """Whether a value is a placeholder. In single quotes `$word` is no variable, and a path has more than one name."""
    value, before = text[slice(*span)], text[max(0, span[0] - 2) : span[0]]
    is_plain = (before == "='" and _DOLLAR_WORD(value)) or (value.rfind("/") == 0 and looks_random(value[1:]))
    return is_placeholder(value) and not is_plain


def _line_of_env(match: re.Match[str], claim: Claim) -> Span | None:
    """Find the value of a line that is just `NAME=value`, as `env` prints it. Any sign may be a part of that value."""
    text, start = match.string, match.start()
    is_line = match["joint"] == "=" and match["name"].isupper() and text[max(0, start - 1) : start] in ("", "\n")
    value = _TO_LINE_END.match(text, match.end()) if is_line and claim is Claim.PASSWORD else None
    return value.span() if value and re.search("[;&,].", value[0]) else None


def named_secrets(text: str, least: Claim = Claim.PERHAPS) -> Iterator[Span]:
    """Find the values that follow a secret's name, if the name claims at least `least`."""
    done = 0
    for match in _ASSIGNMENT.finditer(text):
        if (claim := claim_of(match["name"])) >= least and match.start() >= done:
            before = text[max(0, match.start() - 80) : match.start()]
            span = _line_of_env(match, claim) or (_assigned if match["joint"] else _following)(match, claim, before)
            if not span or _stands_for_one(text, span):
                span = bridged(text, match.end("name"), claim)
            if span and not _stands_for_one(text, span):
                _, done = span = _to_its_end(text, span)
                yield span
    for match in _PAIR.finditer(text) if "alue" in text else ():
        claim = claim_of(match["name"])
        if claim >= least and (span := _value_at(text, match.end())) and fits(text[slice(*span)], claim):
            yield _to_its_end(text, span)


def _to_its_end(text: str, span: Span) -> Span:
    rest = _REST.match(text, span[1]) if _JUDGED - 2 <= span[1] - span[0] <= _JUDGED else None
    return (span[0], rest.end()) if rest else span


def _value_at(text: str, start: int) -> Span | None:
    if quoted := _QUOTED.match(text, start):
        return quoted.span(2)
    if not (bare := _BARE.match(text, start)):
        return None
    value = bare[0].rstrip(",;")
    while value[-1:] in (")", "]", "}") and not any(opening in value for opening in "([{"):
        value = value[:-1].rstrip(",;")
    return (start, start + len(value)) if value else None


def _assigned(match: re.Match[str], claim: Claim, before: str) -> Span | None:
    """Find the value after `=` or `:`."""
    text, start, name, joint = match.string, match.end(), match["name"], match["joint"]
    is_variable = joint in ("=", ":-") and name.isupper()
    if is_variable and name == "PASS":
        claim = Claim.PASSWORD
    if joint == "=" and "." not in name and before.endswith(("?", "&", "&amp;")):
        found = _IN_QUERY.match(text, start)
        is_long = found and len(found[0]) >= (10 if found[0].isalnum() else 16)
        is_secret = found and is_literal_secret(found[0], max(claim, Claim.KEY) if is_long else claim)
        return found.span() if found and is_secret else None
    if block := _BLOCK.match(text, start):
        return block.span(2) if fits(block[2], claim) and "-----BEGIN" not in block[2] else None
    if quoted := _QUOTED.match(text, start):
        if joint == "=" and before.endswith(quoted[1]) and quoted[2][0] in " +,.)":
            return None  # the quote closes a string that ends in the name
        is_secret = (fits if is_variable else is_literal_secret)(quoted[2], claim) or _is_setting(
            match, claim, quoted[2]
        )
        return quoted.span(2) if is_secret else None
    if joint == "=" and text[start : start + 1].isspace():
        return None
    line = _LINE_START.search(before)
    whole = (is_variable and before.endswith('"') and _TO_QUOTE.match(text, start)) or (
        line and claim is Claim.PASSWORD and _PHRASE.match(text, start)
    )
    if whole and "=" not in whole[0].rstrip("=") and " " in whole[0] and is_literal_secret(whole[0], claim):
        return whole.span()
    if not (span := _value_at(text, start)):
        return None
    value, after = text[slice(*span)], text[span[1] : span[1] + 1]
    is_indented = bool(line and line["indent"])
    place = _Place(
        joint=joint,
        starts_line=bool(line),
        is_indented=is_indented,
        ends_line=bool(_LINE_END.match(text, span[1])),
        is_argument=after in (",", ")") and (is_indented or before.rstrip(" ").endswith(("(", ","))),
        is_attribute=name.startswith(("self.", "this.")),
    )
    is_secret = (_is_variables_secret if is_variable else _is_bare_secret)(value, claim, place)
    return span if is_secret or (place.starts_line and place.ends_line and _is_setting(match, claim, value)) else None


def _is_setting(match: re.Match[str], claim: Claim, value: str) -> bool:
    """Whether a value that reads like a type or a label is a secret, as in YAML's `DB_PASSWORD: BlueSky`."""
    if claim is not Claim.PASSWORD or not re.fullmatch(r"[A-Za-z][A-Za-z\d-]{5,}", value) or value.lower() in EVERYDAY:
        return False
    if match["name"].isupper() and match["joint"].startswith(":"):
        return not (value.isupper() or _ANNOTATION(value))
    is_json_text = match.string[match.end() : match.end() + 1] == '"' and match[0].startswith(f'{match["name"]}":')
    return bool(re.search(r"[a-z]\d\d+$", value) or (is_json_text and re.fullmatch(r"(?:[A-Z][a-z]+){3,}", value)))


def _is_variables_secret(value: str, claim: Claim, place: _Place) -> bool:
    """Judge the value in `NAME=value`, which is seldom source code."""
    is_whole_line = place.starts_line and not place.is_indented and place.ends_line and not value.endswith("(")
    is_code = not is_whole_line and (
        _EXPRESSION.fullmatch(value) or (place.is_argument and _IDENTIFIER.fullmatch(value))
    )
    is_setting = value.isdigit() and len(value) < 5
    return looks_random(value) or (fits(value, claim) and not is_code and not is_setting)


def _is_bare_secret(value: str, claim: Claim, place: _Place) -> bool:
    """Judge a value without quotes. YAML, an INI file or a log has a secret where source code has a name or a type."""
    joint, is_whole_line = place.joint, place.starts_line and place.ends_line
    if looks_random(value):
        return True
    if joint.endswith(":") and not re.fullmatch(r"[A-Za-z]{4,}\d{2,}\W?", value):
        return False
    if not is_literal_secret(value, claim) or _EXPRESSION.fullmatch(value):
        return False
    if not _IDENTIFIER.fullmatch(value):
        is_prose = re.fullmatch(r"[A-Za-z'/-]+[.:]?", value) and not is_whole_line
        return (joint == "=" or place.ends_line or not value.isdigit()) and not is_prose
    if _COMPOUND.fullmatch(value):
        is_setting = is_whole_line and (":" in joint or (joint == "=" and not place.is_indented))
        return is_setting and bool(re.fullmatch(r"[a-z]\w+", value))
    if joint == "=":
        return not place.is_argument
    if not place.ends_line or place.is_attribute or _TYPE.fullmatch(value):
        return False
    return any(map(str.isdigit, value)) or (place.starts_line and (":" in joint or not place.is_indented))


def _following(match: re.Match[str], claim: Claim, before: str) -> Span | None:
    """Find the value after a flag, a setting, an XML tag or a first argument."""
    text, name, gap = match.string, match["name"], match["gap"]
    if not (gap and (span := _value_at(text, match.end()))):
        return None
    value, is_quoted = text[slice(*span)], span[0] > match.end()
    if gap == ">":
        is_assigned = before.endswith("<") and text.startswith("</", span[1])
    elif name.startswith("-"):
        is_metavar = re.fullmatch(r"[A-Z_]+|[A-Z][a-z]+|[-\[<=|].*", value) or (len(gap) > 1 and not is_quoted)
        is_assigned = not is_metavar and (is_quoted or not gap.strip())
    elif "," in gap:
        is_assigned = (
            is_quoted and before.endswith(("('", '("', "( '", '( "')) and (name.isupper() or looks_random(value))
        )
    elif _SETS.search(before) or (before.endswith(("\n", '"')) and _TAKES_A_WORD.fullmatch(name)) or not before:
        is_assigned = bool(before or _LINE_END.match(text, span[1] + is_quoted)) and not _EXPRESSION.fullmatch(value)
    else:  # a row of a table
        is_column = claim is Claim.PASSWORD and gap != " " and (name.isupper() or any(map(str.isdigit, value)))
        is_column = is_column and bool(_CELL_END.match(text, span[1])) and not _EXPRESSION.fullmatch(value)
        is_assigned = is_column or (looks_random(value) and (claim > Claim.PERHAPS or len(gap) > 1))
    return span if is_assigned and is_literal_secret(value, claim) else None


def _placed(text: str) -> Iterator[Span]:
    """Find the secrets that their place in a URL, a header or a well-known command gives away."""
    for hint, pattern in _PLACES:
        for match in pattern.finditer(text) if hint in text else ():
            group = match.lastgroup or ""
            value = match[group]
            if group == "coded":
                is_secret = looks_random(value) or (len(value) >= 16 and value.isalnum() and not _TYPE.fullmatch(value))
                is_secret = is_secret or bool(re.search(r"[A-Za-z]\d|\d[A-Za-z]|\w=$", value) and "_" not in value)
            elif group == "made_up":
                is_secret = looks_made_up(value)
            else:
                is_secret = looks_random(value) if group == "random" else is_literal_secret(value, Claim.PASSWORD)
            if is_secret:
                yield match.span(group)


def _cookies(text: str) -> Iterator[Span]:
    for match in _COOKIES.finditer(text) if "ookie" in text or "COOKIE" in text or " -b " in text else ():
        jar, start = match["jar"].partition(";")[0] if match["one"] else match["jar"], match.start("jar")
        yield from ((start + cookie.start(1), start + cookie.end(1)) for cookie in _COOKIE.finditer(jar))
    yield from (match.span(1) for match in _COOKIE_FILE.finditer(text))
