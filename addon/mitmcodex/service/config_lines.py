"""Put the service's two lines into Codex's config.toml, and take them out again.

The edit is made on lines of text, so every other byte stays. A line that ours replaces becomes a comment, so the file
alone is enough to undo the edit.
"""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mitmcodex.service import ServiceError, files
from mitmcodex.service.settings import KEYS, Settings, urls

_BOM = "\ufeff"
_SET_ASIDE = "# mitmcodex off restores: "
_KEY = rf"""[ \t]*["']?(?P<key>{"|".join(KEYS)})["']?[ \t]*="""
_STARTS_KEY = re.compile(_KEY).match
_LINE = re.compile(_KEY + r"""[ \t]*["'](?P<url>[^"']*)["'][ \t]*(?P<comment>#.*)?\s*""").fullmatch
_MARK = re.compile(r"[ \t]*# mitmcodex on, port (\d{1,5})")
_LONGEST_STATEMENT = 8


def read(path: Path) -> str:
    """Return the file's text with its BOM and line endings, or "" if it is missing. Raises `ServiceError`."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise ServiceError(f"Cannot read {path}: {error.strerror}.") from None


def check_writable(path: Path) -> None:
    """Refuse a read-only file, even to root: its owner, such as a dotfile manager, does not want it changed."""
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise ServiceError(f"{path.resolve()} is read-only. Make it writable, and try again.")


def write(path: Path, text: str) -> None:
    """Raises `ServiceError`."""
    check_writable(path)
    try:
        files.write(path, text.encode(errors="surrogateescape"))
    except OSError as error:
        raise ServiceError(f"Cannot write {path}: {error.strerror}.") from None


def parsed(text: str) -> dict[str, Any] | None:
    """Return a config's values, or None if it is not valid TOML."""
    import tomlkit  # `status --line` does without it

    with contextlib.suppress(tomlkit.exceptions.TOMLKitError, RecursionError):
        return tomlkit.loads(text.removeprefix(_BOM)).unwrap()
    return None


def ours(text: str, port: int | None = None) -> dict[str, str]:
    """Return the URL of each line that a service has put in. One for `port` counts even without its comment."""
    found = (_as_ours(line, port) for line in _split(text)[1])
    return {match["key"]: match["url"] for match in found if match}


def added(text: str, port: int) -> str:
    """Return a valid config that has none of our lines, with them. Raises `ServiceError`."""
    bom, lines = _split(text)
    for key in KEYS:
        for index in _statement(lines, key):
            lines[index] = _SET_ASIDE + lines[index]
    newline = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    # An editor's directive, such as `#:schema`, has to stay first.
    top = next((index for index, line in enumerate(lines) if not re.match(r"#:.*\n", line)), len(lines))
    lines[top:top] = [_line(key, port) + newline for key in KEYS]
    return bom + "".join(lines)


def moved(text: str, old_port: int, port: int) -> str:
    """Return the config with our lines pointing at another port."""
    bom, lines = _split(text)
    found = ((line, _as_ours(line, old_port)) for line in lines)
    return bom + "".join(_line(match["key"], port) + _ending(line) if match else line for line, match in found)


def removed(text: str, settings: Settings | None) -> str:
    """Return the config without our lines, and with those that they replaced. What the user has changed stays."""
    bom, lines = _split(text)
    # A program that rewrites the file may have dropped the comments.
    lost = dict(settings.replaced) if settings and _SET_ASIDE not in text else {}
    kept = []
    for line in lines:
        if not (match := _as_ours(line, settings.port if settings else None)):
            kept.append(_MARK.sub("", line))
            continue
        if remark := _MARK.sub("", match["comment"] or "").strip():
            kept.append((remark if remark.startswith("#") else f"# {remark}") + _ending(line))
        if (key := match["key"]) in lost:
            kept.append(f"{key} = {json.dumps(lost.pop(key), ensure_ascii=False)}{_ending(line)}")
    return bom + "".join(_brought_back(kept))


def _brought_back(lines: list[str]) -> list[str]:
    """Make each line that was set aside count again. Where the user has set that key since, it stays a comment."""
    if not any(line.startswith(_SET_ASIDE) for line in lines):
        return lines
    values = parsed("".join(lines))
    taken = {match["key"] for line in lines if (match := _STARTS_KEY(line))} if values is None else set(values)
    key, result = "", []
    for line in lines:
        if line.startswith(_SET_ASIDE):
            line = line.removeprefix(_SET_ASIDE)
            key = match["key"] if (match := _STARTS_KEY(line)) else key
            line = f"# {line}" if key in taken else line
        result.append(line)
    return result


def _statement(lines: list[str], key: str) -> range:
    """Find the lines that set a top-level key: those without which the file lacks that key and nothing else."""
    values: Mapping[str, Any] = parsed("".join(lines)) or {}
    if key not in values:
        return range(0)
    others = repr({name: value for name, value in values.items() if name != key})  # nan is not equal to itself
    for start, line in enumerate(lines):
        if (match := _STARTS_KEY(line)) and match["key"] == key:
            for end in range(start + 1, start + 1 + _LONGEST_STATEMENT):
                if repr(parsed("".join(lines[:start] + lines[end:]))) == others:
                    return range(start, end)
    raise ServiceError(f'Cannot find the line that sets {key} in Codex\'s config.toml. Write it as {key} = "URL".')


def _as_ours(line: str, port: int | None) -> re.Match[str] | None:
    if not (match := _LINE(line)):
        return None
    ports = filter(None, [port, *map(int, _MARK.findall(match["comment"] or ""))])
    return match if any(urls(each)[match["key"]] == match["url"] for each in ports) else None


def _line(key: str, port: int) -> str:
    return f'{key} = "{urls(port)[key]}"  # mitmcodex on, port {port}'


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _split(text: str) -> tuple[str, list[str]]:
    """Return the BOM and the lines. `splitlines` would also cut at characters that TOML allows in a comment."""
    return _BOM * text.startswith(_BOM), re.findall(r".*\n|.+", text.removeprefix(_BOM))
