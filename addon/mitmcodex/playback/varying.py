"""The values that change from run to run: folders, handles, timings and dates.

Matching replaces them with marks, and a cassette with stand-ins that look real. Both do it with these functions, so a
cassette changes nothing that matching compares.
"""

import html
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from mitmcodex.actions.outputs import TIMINGS
from mitmcodex.playback.folders import hidden
from mitmcodex.protocol.items import ENVIRONMENT, Item, Source, folders_in, parts_of, text_of

type _StandIn = str | Callable[[re.Match[str]], str]

PROMPT_SOURCES = (Source.TYPED, Source.CONFIGURED)
"""An id or a date in a text from one of these was written on purpose, and does not vary."""
IDS_OF_REQUEST = frozenset({"id", "client_metadata", "prompt_cache_key", "safety_identifier", "stream", "store"})
is_varying_header = re.compile("[-_]id$|state|metadata|trace|baggage|length|retry").search
TODAY = re.compile(r"<current_date>([^<\n]+)</current_date>")
# The model names these again in later calls, so a replayed call must get the live ones.
HANDLE = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?P<lead>session[_ ](?:id|ID)\\?\"?[:=]? ?)(?P<number>\d+)"
)
LONGEST_YIELD = ", yield_time_ms: 30000 /* replay */"
"""What playback adds to a command in a script, where no wait after the script could make up for its being slow."""
CELL = re.compile(r'(?<="cell_id":)(\s*"?)([\w-]+)')
DATES = re.compile(
    r"\b\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z| ?[+-]\d\d:?\d\d)?)?"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d(?: [A-Z+\d-]+){0,2} \d{4}"
    r"|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d\d? \d\d:\d\d\b"
)


def distinct_folders(items: Sequence[Item]) -> tuple[str, ...]:
    """Return each working folder once, oldest first. The root is left out, since every path starts with it."""
    return tuple(dict.fromkeys(folder for folder in folders_in(items) if len(folder) > 1))


def days_in(items: Iterable[Item]) -> tuple[str, ...]:
    """Return each date that Codex's context gives for the day of the run."""
    texts = (text for item in items if b"<current_date>" in item.raw for text in contexts(item))
    return tuple(dict.fromkeys(day for text in texts for day in TODAY.findall(text)))


@lru_cache(maxsize=256)
def contexts(item: Item) -> list[str]:
    """Return the parts of a message in which Codex describes the machine."""
    parts = (part for _, part in parts_of(item)) if item.role in ("user", "developer") else ()
    return [text for part in parts if is_context(text := text_of(part))]


def is_context(text: str) -> bool:
    return text.lstrip().startswith(ENVIRONMENT)


def is_prompt(item: Item) -> bool:
    return item.type == "message" and any(source in PROMPT_SOURCES for source, _ in parts_of(item))


def without_folders(text: str, folders: Sequence[str], stand_in: str) -> str:
    """Replace each folder, also in its XML spellings. The `{}` in `stand_in` gets its count, from the second on."""
    marks = {
        spelling: stand_in.format(count if count > 1 else "")
        for count, folder in enumerate(folders, 1)
        for spelling in (folder, as_xml(folder), html.escape(folder), html.escape(folder, quote=False))
    }
    return hidden(text, marks)


def as_xml(folder: str) -> str:
    """Escape a folder as Codex does in its context."""
    return html.escape(folder).replace("&#x27;", "&apos;")


def without_run_values(text: str, *, handle: _StandIn, timing: _StandIn, date: _StandIn, strict: bool) -> str:
    """Replace the handles, timings and dates in a text that is no prompt. With `strict`, dates stay."""
    text = TIMINGS.sub(timing, HANDLE.sub(handle, text))
    return text if strict else DATES.sub(date, text)


def handle_in(match: re.Match[str]) -> str:
    """Return the handle in a match of `HANDLE`, without the words that lead up to it."""
    return match["number"] or match[0]
