"""Find secrets that stand apart from their names: on a later line, behind markup, or in a column.

The less a layout says, the more the value itself must look like a secret. Every repeat is bounded or possessive.
"""

import re
from collections.abc import Iterator

from mitmcodex.secrets.names import Claim, claim_of, is_literal_secret, looks_generated, looks_made_up

type Span = tuple[int, int]

LINE_BREAK = r"\r?\n(?:[+-](?=  )|[ ]{0,8}+\d{1,6}(?:\t|[:-](?= ))|[\w./-]{1,200}?[:-]\d{1,6}[:-](?= ))?"
"""With what diff, nl or grep puts before the next line."""

# What may stand between a name and its value: signs, and the words that formats have for "the value is".
_BRIDGE = re.compile(
    rf"""(?:{LINE_BREAK}|[ \t]++|(?P<sign>["'`:=>(\[{{│]|\|\||\?\?|- |\\(?=\r?\n))|[\])]|[&!]!?[a-z_-]{{1,30}}+ """
    r"""|</(?:key|name)>|<!\[CDATA\[|<(?:value|string)>|(?:\w{1,10}:)?value["']? ?[:=]|default ++=|string\(\d++\)"""
    r"""|(?:type ++= string|sensitive ++= true|"sensitive": true,|"type": "string",|description ++= "[^"\n]{0,200}+")"""
    r"""|(?<= )or |--(?:body|value) ){1,24}+"""
)
_NAMES_THE_VALUE = re.compile(r"""(?:<(?:value|string)>|CDATA\[|(?:value["']? ?[:=]|default +=|\(\d+\)) ?["'])\Z""")
_LEADS_TO_NO_VALUE = re.compile(r"""\A\[|(?<!["'])(["'])\1\s""").search
"""A subscript or a test's parameters follow the name, or its value is an empty string."""
_VALUE = re.compile(r"""[^\s"'`<>\[\](){},;]{4,300}+(?!["']:)(?=["'`<\]]|[ \t]{0,80}+(?:[\r\n│]|\Z))""")
_NEXT_THING = re.compile(r"[a-z]+\d+|\w+=[^=].*").fullmatch
"""On a line of its own, this is a program, a file or the next setting."""

_VALUE_FIRST = re.compile(
    r"""alue["']? ?[:=] ?["'](?P<value>[^\n"']{4,300}+)["'],?\s{1,40}+"""
    r"""["']?(?:[Nn]ame|[Kk]ey)["']? ?[:=] ?["'](?P<name>[\w.:/-]{2,80}+)["']"""
)

_TELLING_WORD = re.compile(r"(?i)pass|secret|token|key")
_HEADING = re.compile(r"""(?<![\w ",;|│\t-])(?=[\w "-]*+([,;|│\t]))[\w ",;|│\t-]{3,400}+\r?\n""")
_ROW = re.compile(r"([^\r\n]{1,2000}+)(?:\r?\n)?")
_CELL = re.compile(r'[^\s"]+')
_RULE = re.compile(r"[-+|:= ─├┼┤]+").fullmatch

_WORDS = re.compile(r"(?=(?<![\w-])((?:[A-Za-z]+ )?[\w-]+))")
_PUBLIC = re.compile(r"(?i)pub|sha\d|h1:|hash|digest|checksum|integrity|fingerprint|ssh-|base64,|id\W{0,4}\Z")
_KEY_SHAPED = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z\d+/]{24,128}={0,2}").fullmatch
_NEAR = 100


def bridged(text: str, name_end: int, claim: Claim) -> Span | None:
    """Find a name's value behind line breaks and markup."""
    if not ((bridge := _BRIDGE.match(text, name_end)) and (value := _VALUE.match(text, bridge.end()))):
        return None
    if _LEADS_TO_NO_VALUE(bridge[0]):
        return None
    if claim > Claim.PERHAPS and _NAMES_THE_VALUE.search(bridge[0]):
        return value.span() if is_literal_secret(value[0], claim) else None
    is_next_thing = "\n" in bridge[0] and bridge[0][-1].isspace() and _NEXT_THING(value[0])
    is_joined = (bridge["sign"] or "<" in bridge[0]) and not is_next_thing
    return value.span() if is_joined and _speaks_for_itself(value[0], claim) else None


def values_before_names(text: str) -> Iterator[Span]:
    for match in _VALUE_FIRST.finditer(text):
        if (claim := claim_of(match["name"])) and is_literal_secret(match["value"], claim):
            yield match.span("value")


def columns(text: str) -> Iterator[Span]:
    """Find the cells under a secret's name, in CSV and in the tables that database clients print."""
    start = 0
    while heading := _HEADING.search(text, start):
        separator, start = heading[1], heading.end()
        names = heading[0].split(separator) if _TELLING_WORD.search(heading[0]) else []
        claims = [claim_of(name.strip()) for name in names]
        while any(claim > Claim.PERHAPS for claim in claims) and (row := _ROW.match(text, start)):
            if len(cells := row[1].split(separator)) >= len(claims):  # the last row may run on into JSON
                for cell, claim in zip(cells, claims, strict=False):
                    value = _CELL.search(cell) if claim > Claim.PERHAPS else None
                    if value and _speaks_for_itself(value[0], claim):
                        yield start + value.start(), start + value.end()
                    start += len(cell) + 1
            elif not _RULE(row[1]):
                break
            start = row.end()


def is_key_near_a_name(text: str, span: Span) -> bool:
    """Whether a run of base64's characters is random, and closely follows a word for a secret."""
    start, end = span
    value, before = text[start:end], text[max(0, start - _NEAR) : start]
    is_part = re.search(r"[\w./-]\Z", before) or re.match(r"[\w-]|\.\w", text[end : end + 2])
    if is_part or not (_KEY_SHAPED(value) and looks_generated(value)) or _PUBLIC.search(before):
        return False
    return any(claim_of(word) for words in _WORDS.findall(before) for word in (words, words.lower()))


def _speaks_for_itself(value: str, claim: Claim) -> bool:
    return looks_generated(value) or (claim is Claim.PASSWORD and looks_made_up(value))
