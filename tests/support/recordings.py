"""Recordings in tests."""

import difflib
import io
import json

from click.testing import CliRunner

from mitmcodex.captures.recording import reader
from mitmcodex.captures.recording.writer import RecordingWriter
from mitmcodex.cli.main import main
from mitmcodex.display.listing import turn_facts

HEADER = '{"mitmcodex":"recording","version":1}\n'


def by_hand(*lines):
    """A recording of these turns, numbered from 1. A line's `asks` and `says` are its two messages."""
    text = HEADER
    for number, fields in enumerate(lines, 1):
        line = {"turn": number, **fields}
        for short, key, role in (("asks", "adds", "user"), ("says", "output", "assistant")):
            if short in line:
                line[key] = [{"role": role, "content": line.pop(short)}]
        text += json.dumps(line) + "\n"
    return text


def changed_lines(old, new):
    """As a pull request counts them."""
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0))[2:]
    return [line for line in lines if line.startswith(("+", "-"))]


def invoke(*arguments):
    """Run the command in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def encoded(turns):
    writer = RecordingWriter()
    return b"".join(map(writer.encode, turns))


def decoded(data):
    return list(reader.read(io.BytesIO(data.encode() if isinstance(data, str) else data), lambda done, size: None))


def everything(turns):
    """All that a record holds, and all that `turns --json` makes of it."""
    return [
        (
            *(turn.meta, turn.started_at, turn.method, turn.url, turn.status, turn.rebuilt, turn.resent),
            *(list(headers.items()) for headers in (turn.headers, turn.response_headers)),
            *(turn.body, turn.response_body, turn.request.items, turn.request.fields, turn.events),
            turn_facts(number, turn),
        )
        for number, turn in enumerate(turns, 1)
    ]
