"""Conversations of a given size, shaped like a coding session."""

import base64
import io
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

type Item = dict[str, Any]

MB = 1_000_000
MIX = "a tool list, messages, sealed reasoning, shell calls, and outputs of 0.2 to 30 kB of code"
_WORDS = "account buffer café config delta event frame handler index parse request socket stream token turn".split()  # noqa: SIM905


def message(text: str, role: str = "user") -> Item:
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def history(size: float, code: Callable[[random.Random, int], str] | None = None) -> list[Item]:
    """About 380 items for each megabyte, the same ones every time."""
    chance = random.Random(0)
    items = [_tools(chance)]
    total = 0
    while total < size:
        step = _step(chance, len(items), code or _code)
        total += len(json.dumps(step, ensure_ascii=False, separators=(",", ":")).encode())
        items += step
    return items


def source_history(size: float) -> list[Item]:
    """The same, with real source text as the outputs, and none of it twice. Made-up code compresses too well."""
    library = sorted(Path(base64.__file__).parent.glob("*.py"))
    source = io.StringIO("".join(path.read_text(encoding="utf-8") for path in library))
    return history(size, lambda _, length: source.read(length))


def _tools(chance: random.Random) -> Item:
    tools = [
        {"type": "function", "name": f"tool_{n}", "description": " ".join(chance.choices(_WORDS, k=60))}
        for n in range(12)
    ]
    return {"type": "additional_tools", "role": "developer", "tools": tools}


def _step(chance: random.Random, number: int, code: Callable[[random.Random, int], str]) -> list[Item]:
    sealed = base64.urlsafe_b64encode(chance.randbytes(chance.randint(600, 2400))).decode()
    arguments = json.dumps({"cmd": f"sed -n 1,200p src/{chance.choice(_WORDS)}_{number}.py"})
    output = code(chance, chance.choice([200, 1000, 2000, 4000, 6000, 10_000, 30_000]))
    call = {"call_id": f"call_{number}"}
    step: list[Item] = [
        {"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": sealed},
        {"type": "function_call", "id": f"fc_{number}", **call, "name": "exec_command", "arguments": arguments},
        {"type": "function_call_output", **call, "output": output},
    ]
    if number > 1 and chance.random() > 0.25:
        return step
    question, answer = (" ".join(chance.choices(_WORDS, k=words)) for words in (30, 120))
    return [message(question), *step, message(answer, "assistant")]


def _code(chance: random.Random, size: int) -> str:
    lines = ('    {}_{} = {}.get("{}", {})\n'.format(*chance.choices(_WORDS, k=5)) for _ in range(size // 48))
    return "".join(lines)
