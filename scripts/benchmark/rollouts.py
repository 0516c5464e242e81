"""A folder of rollouts with the sizes, lines and commands of real sessions, the same ones every time.

The proportions are those of 103 rollouts in two public repositories: 18 kB and 10 lines for each response.
"""

import base64
import functools
import random
import uuid
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from benchmark.history import Item, message

_START = 1_772_323_200
_DAYS = 120
_MODELS = ("gpt-5.3-codex", "gpt-5.4", "gpt-5.5")
_COMMANDS = {
    "sed -n '{n},{m}p' {file}": 30,
    "nl -ba {file} | sed -n '{n},{m}p'": 10,
    'rg -n "{word}|{other}\\(" src tests -S | head -n {n}': 16,
    "ls -la src/{word} && cat {file}": 10,
    "git status --short && git diff -- {file}": 8,
    "npm run -s test -- {word} 2>&1 | tail -n {n}": 8,
    "python -m pytest -q tests/test_{word}.py -k {other}": 6,
    "find src -name '*{word}*' -type f 2>/dev/null | sort | head -{n}": 4,
    'for f in src/{word}/*.py; do echo "== $f"; sed -n 1,{n}p "$f"; done': 3,
    "python3 - <<'PY'\n{text}\nPY": 3,
    "cat > {file} <<'EOF'\n{text}\nEOF": 2,
}


@functools.cache
def _source() -> str:
    library = sorted(Path(base64.__file__).parent.glob("*.py"))
    return "".join(path.read_text(encoding="utf-8") for path in library)


@functools.cache
def _words() -> list[str]:
    return sorted({word for word in _source().split() if word.isalpha() and word.isascii() and word.islower()})


class Session:
    def __init__(self, home: Path, number: int) -> None:
        chance = self._chance = random.Random(number)
        self._at = _START + chance.random() * _DAYS * 86400
        self.id, began = self._timed_id(), datetime.fromtimestamp(self._at, UTC)
        self.path = home / f"sessions/{began:%Y/%m/%d}/rollout-{began:%Y-%m-%dT%H-%M-%S}-{self.id}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.turns, self.tokens = 0, Counter[str]()
        self._lines: list[bytes] = []
        self._context, self._cached = 9000, 0
        self._counts: Item | None = None
        project = chance.choice(_words()[:12])
        self._settings = {"cwd": f"/home/me/{project}", "model": chance.choice(_MODELS), "effort": "medium"}
        self._notes = _source()[: 100 + 2 * chance.randrange(5000)]
        start = {"id": self.id, "cwd": self._settings["cwd"], "base_instructions": {"text": _source()[:12_500]}}
        self._line("session_meta", start | {"git": {"repository_url": f"git@example.com:me/{project}.git"}})
        self._item(message(f"<permissions instructions>\n{_source()[:3000]}", "developer"))
        self._item(message(f"# AGENTS.md instructions\n{self._notes}"))
        self._item(message(f"<environment_context><cwd>{self._settings['cwd']}</cwd></environment_context>"))

    def work(self, turns: int | None = None) -> int:
        """Add some turns, or as many as a session has, and return the bytes that were written."""
        for turn in range(turns or min(456, 1 + int(self._chance.lognormvariate(2.9, 1.1)))):
            if not turn or self._chance.random() < 0.18:
                self._prompt()
            self._turn()
        with self.path.open("ab") as file:
            written, self._lines = file.write(b"".join(self._lines)), []
        return written

    def _prompt(self) -> None:
        self._at += self._chance.expovariate(1 / 300)
        self._event("task_started", turn_id=self._timed_id())
        self._item(message(text := self._text(2000)))
        self._event("user_message", message=text)

    def _turn(self) -> None:
        chance, call_id = self._chance, f"call_{self._chance.getrandbits(96):x}"
        self._line("turn_context", self._settings | {"user_instructions": self._notes})
        self._count()
        self._at += chance.uniform(2, 25)
        summary, sealed = self._text(150), base64.urlsafe_b64encode(chance.randbytes(chance.randrange(500, 2000)))
        self._event("agent_reasoning", text=summary)
        thought = {"summary": [{"type": "summary_text", "text": summary}], "encrypted_content": sealed.decode()}
        self._item({"type": "reasoning", **thought})
        if chance.random() < 0.65:
            self._event("agent_message", message=(said := self._text(500)))
            self._item(message(said, "assistant"))
        call, output = self._call()
        self._item(call | {"call_id": call_id})
        cached = self._cached // 128 * 128 if chance.random() > 0.12 else min(self._cached, 8192)
        last = {"input_tokens": self._context, "cached_input_tokens": cached, "output_tokens": 450}
        last |= {"reasoning_output_tokens": 150, "total_tokens": self._context + 450}
        self.tokens.update(last)
        self._counts = {"total_token_usage": dict(self.tokens), "last_token_usage": last}
        self._count()
        self._item({"type": f"{call['type']}_output", "call_id": call_id, "output": output})
        self.turns, self._cached, self._context = self.turns + 1, self._context, self._context + 450 + len(output) // 4
        if self._context > 230_000:
            kept = [message(self._text(2000)), {"type": "compaction", "encrypted_content": sealed.decode()}]
            self._line("compacted", {"message": "", "replacement_history": kept})
            self._context, self._cached = 12_000, 0

    def _call(self) -> tuple[Item, str]:
        chance = self._chance
        word, other = chance.choices(_words(), k=2)
        file, line = f"src/{word}/{other}.py", chance.randrange(1, 400)
        if chance.random() < 0.18:
            added = self._text(2400).replace("\n", "\n+")
            patch = f"*** Begin Patch\n*** Update File: {file}\n@@\n+{added}\n*** End Patch"
            done = {"output": f"Success. Updated the following files:\nM {file}\n", "metadata": {"exit_code": 0}}
            return {"type": "custom_tool_call", "name": "apply_patch", "input": patch}, _json(done)
        [form] = chance.choices(list(_COMMANDS), list(_COMMANDS.values()))
        command = form.format(n=line, m=line + 200, file=file, word=word, other=other, text=self._text(900))
        arguments = _json({"cmd": command, "workdir": self._settings["cwd"], "max_output_tokens": 6000})
        output = f"Chunk ID: 1f\nWall time: 0.05 seconds\nProcess exited with code 0\nOutput:\n{self._text(4200)}"
        return {"type": "function_call", "name": "exec_command", "arguments": arguments}, output

    def _count(self) -> None:
        limits = {}
        for slot, minutes in (("primary", 300), ("secondary", 10080)):
            window, gone = divmod(self._at, minutes * 60)
            used = float(int(100 * gone / minutes / 60))
            limits[slot] = {
                "used_percent": used,
                "window_minutes": minutes,
                "resets_at": int(window + 1) * minutes * 60,
            }
        self._event("token_count", info=self._counts, rate_limits={"limit_id": "codex", **limits, "plan_type": "plus"})

    def _text(self, mean: int) -> str:
        start = self._chance.randrange(len(_source()) - 50_000)
        return _source()[start : start + 20 + min(40_000, int(self._chance.expovariate(1 / mean)))]

    def _timed_id(self) -> str:
        return str(uuid.UUID(int=int(self._at * 1000) << 80 | 0x7000_8 << 60 | self._chance.getrandbits(60)))

    def _item(self, item: Item) -> None:
        self._line("response_item", item)

    def _event(self, kind: str, **fields: object) -> None:
        self._line("event_msg", {"type": kind, **fields})

    def _line(self, kind: str, payload: Item) -> None:
        at = datetime.fromtimestamp(self._at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        self._lines.append(msgspec.json.encode({"timestamp": at, "type": kind, "payload": payload}) + b"\n")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def fill(home: Path, size: float) -> tuple[Session, int, int]:
    """Write sessions up to a size in bytes. Returns the last, how many there are, and their output tokens."""
    count = output = 0
    while True:
        size -= (session := Session(home, count)).work()
        count, output = count + 1, output + session.tokens["output_tokens"]
        if size <= 0:
            return session, count, output
