"""The lines with which well-known programs tell of a failure."""

import re

VERDICTS = (
    r"^\W*(?:FAIL(?:ED|URE)?|not ok)\b",
    r"^Traceback \(most recent call last\)",
    r"^(?![0-9a-f]{7,} )\S.*?(?<![\w.])[1-9]\d* (?:failed|failing|failures?|errors?)\b"
    r"|^\s*[1-9]\d* (?:failed|failing)\b",
)
COMPLAINTS = (
    r"^(?:fatal|[Ee]rror|ERROR|panic)\b[:\[ ]|^[\w.]*(?:Error|Exception)\b:|^npm (?:ERR!|error)|^make\S*: \*\*\*",
    r": (?:command not found|not found|No such file or directory|Permission denied)$|Segmentation fault",
)
"""Another locale may word these otherwise, so it means nothing when one is gone."""
LONGEST_LINE = 500
"""How much of a line is searched."""
_IS_SIGN = re.compile("|".join((*VERDICTS, *COMPLAINTS))).search
_LAST_LINES = 100


def telling_line(output: str) -> str:
    """Return the last line that tells of a failure. The very last, often a hint or a duration, is the fallback."""
    lines = output.strip().rsplit("\n", _LAST_LINES)[-_LAST_LINES:]
    sign = next((line for line in reversed(lines) if _IS_SIGN(line[:LONGEST_LINE])), lines[-1])
    return (lines[-1] if sign.startswith("Traceback") else sign).strip()  # a traceback ends with its cause
