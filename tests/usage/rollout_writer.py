"""Rollouts in the shapes that Codex writes, with the counts and times that a test chooses."""

import json
from collections import Counter
from datetime import UTC, datetime

from tests.usage.written import said

MONDAY = 1_792_404_000  # 2026-10-19 at 10:00 in UTC


def timed_id(at):
    digits = f"{int(at * 1000):012x}"
    return f"{digits[:8]}-{digits[8:]}-7000-8000-{digits}"


def limits(used, reset_at, minutes=300, **more):
    return {"primary": {"used_percent": used, "window_minutes": minutes, "resets_at": reset_at}, **more}


class Rollout:
    def __init__(self, at=MONDAY, model="gpt-5.4", has_prompt_ids=True, **session):
        self.id, self.at, self.lines, self.total = timed_id(at), at, [], Counter()
        self.settings, self.has_prompt_ids = {"model": model, "effort": "medium"}, has_prompt_ids
        self.line("session_meta", {"id": self.id, "cwd": "/code/shop", **session})

    def line(self, kind, payload, after=0.0):
        self.at += after
        self.lines.append(
            {"timestamp": datetime.fromtimestamp(self.at, UTC).isoformat(), "type": kind, "payload": payload}
        )
        return self

    def item(self, item, after=0.0):
        return self.line("response_item", item, after)

    def event(self, kind, **fields):
        return self.line("event_msg", {"type": kind, **fields})

    def ask(self, text="Tidy the cart.", after=5.0, **settings):
        self.settings |= settings
        prompt_id = {"turn_id": timed_id(self.at + after)} if self.has_prompt_ids else {}
        return self.line("turn_context", self.settings | prompt_id, after).item(said("user", text))

    def answer(
        self, tokens, cached=0, *, out=100, reasoning=0, written=0, after=3.0, item=None, quota=None, record=False
    ):
        self.item(item or said("assistant", "Tidied."), after)
        last = {"input_tokens": tokens, "cached_input_tokens": cached, "cache_write_input_tokens": written}
        last |= {"output_tokens": out, "reasoning_output_tokens": reasoning}
        if record:
            self.line("token_usage_record", {"thread_id": self.id, "response_id": f"resp_{self.at}", "usage": last})
        self.total.update(last)
        self.info = {"total_token_usage": dict(self.total), "last_token_usage": last}
        return self.repeat(quota)

    def repeat(self, quota=None):
        return self.event("token_count", info=getattr(self, "info", None), rate_limits=quota)

    def run(self, command, tokens, cached=0, *, prints="ok", **more):
        call_id, arguments = f"call_{len(self.lines)}", json.dumps({"cmd": command})
        call = {"type": "function_call", "call_id": call_id, "name": "exec_command", "arguments": arguments}
        self.answer(tokens, cached, item=call, **more)
        return self.item({"type": "function_call_output", "call_id": call_id, "output": prints}, 0.5)

    def copy(self, parent, seconds_a_line, start=0):
        """Copy the parent's lines with new times, or for None with their own."""
        for line in parent.lines[start:]:
            if seconds_a_line is None:
                self.lines.append(line)
            else:
                self.line(line["type"], line["payload"], seconds_a_line)
        self.total = parent.total.copy()
        return self

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"rollout-2026-10-19T10-00-00-{self.id}.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in self.lines), encoding="utf-8")
        return path
