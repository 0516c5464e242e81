"""Recordings written by hand, whose counts a test chooses."""

import json

from click.testing import CliRunner

from mitmcodex.cli.main import main
from tests.support.recordings import HEADER

NOON = 1_780_315_200  # 2026-06-01 in UTC


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def turn(name, tokens, cached=0, *, at=0, account="a", out=10, **more):
    usage = {"input": tokens, "cached": cached, "output": out, "reasoning": 0}
    usual = {"thread": "t", "model": "gpt-5.5", "response_id": f"resp_{name}", "adds": [said("user", f"ask {name}")]}
    attempts = [{"account": account, "status": 200, "seconds": 1}]
    return {"turn": name, "at": NOON + at, "usage": usage, "attempts": attempts, **usual, **more}


def recording(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADER + "".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def run(*arguments, status=0):
    """In this process, so that the price table is loaded once."""
    done = CliRunner().invoke(main, list(map(str, arguments)), prog_name="mitmcodex", catch_exceptions=False)
    assert status in (None, done.exit_code), done.output
    return done


def figures(*arguments):
    return json.loads(run("usage", "--json", *arguments).stdout)


def counts(row):
    return [row[key] for key in ("turns", "input", "cached", "output", "reasoning")]
