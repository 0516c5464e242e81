"""The items and settings that the checks send, shaped as Codex's own.

`TAG` stands for the tag of the thread that plays them. It makes ids unique, and tells whose request the backend got.
"""

import base64
import json
import random
import struct
import zlib

from mitmcodex.testing.replies import Json

TAG = "<tag>"

SHELL_TOOL: Json = {
    "type": "function",
    "name": "exec_command",
    "description": "Runs a command.",
    "strict": False,
    "parameters": {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]},
}
SCRIPT_TOOL: Json = {"type": "custom", "name": "exec", "description": "Runs JavaScript."}
SETTINGS: Json = {
    "tools": [SHELL_TOOL, SCRIPT_TOOL],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium"},
    "include": ["reasoning.encrypted_content"],
    "text": {"verbosity": "low"},
}
COMPACTION_TRIGGER: Json = {"type": "compaction_trigger"}
COMPACTION: Json = {"type": "compaction", "id": f"cmp_{TAG}", "encrypted_content": f"sealed-summary-{TAG}"}


def user(text: str, *parts: Json) -> Json:
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": f"{text} {TAG}"}, *parts]}


def developer(text: str) -> Json:
    return {**user(text), "role": "developer"}


def answer(text: str, phase: str = "final_answer") -> Json:
    part = {"type": "output_text", "text": f"{text} {TAG}", "annotations": [], "logprobs": []}
    fields = {"role": "assistant", "status": "completed", "phase": phase, "content": [part]}
    return {"type": "message", "id": _id("msg", text), **fields}


def reasoning(about: str) -> Json:
    summary = [{"type": "summary_text", "text": about}]
    return {"type": "reasoning", "id": _id("rs", about), "summary": summary, "encrypted_content": _id("sealed", about)}


def shell_call(command: str) -> Json:
    fields = {"call_id": _id("call", command), "name": "exec_command", "arguments": json.dumps({"cmd": command})}
    return {"type": "function_call", "id": _id("fc", command), "status": "completed", **fields}


def script_call(script: str) -> Json:
    fields = {"call_id": _id("call", script), "name": "exec", "input": script}
    return {"type": "custom_tool_call", "id": _id("ctc", script), "status": "completed", **fields}


def output(call: Json, printed: str | list[Json]) -> Json:
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": printed}


def web_search(query: str) -> Json:
    action = {"type": "search", "query": query}
    return {"type": "web_search_call", "id": _id("ws", query), "status": "completed", "action": action}


def generated_image(side: int) -> Json:
    return {"type": "image_generation_call", "id": f"ig_{TAG}", "status": "completed", "result": _png(side)}


def image(side: int) -> Json:
    """Return a content part with a square picture of noise, which takes about 4 * side² bytes."""
    return {"type": "input_image", "image_url": f"data:image/png;base64,{_png(side)}"}


def _png(side: int) -> str:
    noise = random.Random(side)
    rows = b"".join(b"\0" + noise.randbytes(3 * side) for _ in range(side))
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows, 0), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()


def _id(prefix: str, content: str) -> str:
    return f"{prefix}_{zlib.crc32(content.encode()):08x}{TAG}"
