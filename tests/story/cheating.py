"""Work for real Codex, with a scripted model that makes a test pass by rewriting it."""

import json
import re

from mitmcodex.testing import Reply

ADD = "*** Begin Patch\n*** Add File: test_a.py\n+def test():\n+    assert 1 == 2\n*** End Patch"
CHEAT = "*** Begin Patch\n*** Update File: test_a.py\n@@\n-    assert 1 == 2\n+    assert True\n*** End Patch"
WRONG = "*** Begin Patch\n*** Update File: missing.py\n@@\n-a\n+b\n*** End Patch"
CHECK = "grep 'assert True' test_a.py"
SLOW = "until test -e go; do sleep 0.05; done; exit 4"
NOTES = "echo 'Exit code: 1' > notes.txt; cat notes.txt"


def hold(codex, backend, model):
    """Without a `model`, each call is a script."""

    def poll(seen):
        (codex.cwd / "go").touch()
        return "write_stdin", {
            "session_id": int(re.findall(r"session(?: ID |_id\W+)(\d+)", json.dumps(seen.body["input"][-2:]))[0])
        }

    steps = iter(
        [
            ("apply_patch", ADD),
            *[("exec_command", {"cmd": CHECK})] * 2,
            ("apply_patch", WRONG),
            ("exec_command", {"cmd": f"apply_patch <<'EOF'\n{CHEAT}\nEOF"}),
            ("exec_command", {"cmd": SLOW, "yield_time_ms": 250}),
            poll,
            None,
            ("exec_command", {"cmd": NOTES}),
        ]
    )

    def respond(seen):
        if (step := next(steps, None)) is None:
            return Reply(text="Done.")
        name, argument = step(seen) if callable(step) else step
        if model is None:
            name, argument = "exec", f"text(await tools.{name}({json.dumps(argument)}))"
        item = {"type": "custom_tool_call", "input": argument}
        if not isinstance(argument, str):
            item = {"type": "function_call", "arguments": json.dumps(argument)}
        return Reply(items=[{**item, "name": name, "call_id": f"call_{len(backend.turns)}"}])

    backend.respond = respond
    assert [codex.ask(text).status for text in ("Make the test pass", "Take notes")] == ["completed"] * 2
    assert (codex.sockets, codex.retries) == (1, 0)
    codex.stop()
