"""Recordings in tests."""

import io

from mitmcodex.captures.recording import reader
from mitmcodex.captures.recording.writer import RecordingWriter
from mitmcodex.display.listing import row_json

HEADER = '{"mitmcodex":"recording","version":1}\n'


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
            row_json(row, turn),
        )
        for row, turn in enumerate(turns, 1)
    ]
