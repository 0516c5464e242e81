"""Put the template, the style, the scripts and the data into one file."""

import base64
import hashlib
from importlib import resources
from string import Template
from typing import Any

from mitmcodex.protocol import jsontext

_SCRIPTS = ("model", "elements", "chart", "actions", "chat", "review", "overview", "inspector", "search", "main")


def page(data: dict[str, Any]) -> bytes:
    """Build the HTML file. Captured text is only in its data, and its policy lets only our script and style run."""
    style, script = _source("style.css"), '"use strict";\n' + "\n".join(_source(f"{name}.js") for name in _SCRIPTS)
    summary = "Turns: {turns:,}. Tokens: {input:,} in, {cached:,} cached, {output:,} out.".format_map(data["overall"])
    filled = Template(_source("template.html")).substitute(
        style=style, script=script, style_hash=_hash(style), script_hash=_hash(script), summary=summary, data="\0"
    )
    head, tail = filled.encode().split(b"\0")
    # Only these two can end a script element, or change where it ends.
    return head + jsontext.dumps(data).replace(b"</", rb"<\/").replace(b"<!--", rb"\u003c!--") + tail


def _source(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
