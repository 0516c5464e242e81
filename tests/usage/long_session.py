"""An afternoon's work for real Codex, with a scripted model: tools, a picture, a subagent, a rewind and a fork."""

import calendar
import json
import struct
import zlib
from collections import deque

from mitmcodex.testing import Reply

NOISY = "python3 -m unittest -v 2>&1"
FILES = {
    "AGENTS.md": "# Billing\n\n" + "Money is a Decimal, never a float. Run the tests before you answer.\n" * 30,
    "invoice.py": "def total(lines):\n    return sum(round(price * count, 2) for price, count in lines)\n",
    "test_invoice.py": (
        "import unittest\nfrom invoice import total\n\n\nclass Totals(unittest.TestCase):\n"
        "    def test_rounds_once(self):\n        self.assertEqual(round(total([(3.335, 1)] * 3), 2), 10.0)\n\n\n"
        "for n in range(400):\n    setattr(Totals, f'test_order_{n}', lambda self: self.assertEqual(total([]), 0))\n"
    ),
    "orders.csv": "".join(f"{1000 + n},{n * 7919 % 997 / 7:.3f},{n % 9 + 1},EUR\n" for n in range(900)),
}
FIX = """apply_patch <<'EOF'
*** Begin Patch
*** Update File: invoice.py
@@ def total(lines):
-    return sum(round(price * count, 2) for price, count in lines)
+    return sum(price * count for price, count in lines)
*** End Patch
EOF"""
DIAGNOSIS = """`total()` rounds **each line** before it adds them up, so the errors pile up:

```python
return sum(round(price * count, 2) for price, count in lines)
```

- Three lines of 3.335 are rounded three times.
- The test expects one rounding, at the end."""


def hold(codex, backend, proxy, audits=0, branches=True):
    """Each audit adds a prompt and four turns. Without `branches` it ends before the change of model and the fork."""
    personal = backend.account("personal", used_percent=71)
    accounts = {"personal": personal, "work": backend.account("work", used_percent=12)}
    proxy.add_account(personal, priority=1)
    proxy.add_account(accounts["work"])
    for name, text in FILES.items():
        (codex.cwd / name).write_text(text, encoding="utf-8")
    (codex.cwd / "chart.png").write_bytes(_picture())
    main, child = deque(), deque([Reply(command="grep -c EUR orders.csv"), Reply(text="All 900 orders are in euros.")])

    def respond(request):
        accounts[request.account].used_percent += 0.5
        script = child if "x-openai-subagent" in request.headers else main
        return script.popleft() if script and request.types[-1] != "compaction_trigger" else Reply()

    def ask(prompt, *steps, answer, **params):
        main.extend([*(Reply(command=step) if isinstance(step, str) else step for step in steps), Reply(text=answer)])
        assert codex.ask(prompt, **params).status == "completed"

    def audit(numbers):
        for n in numbers:
            rows = f"sed -n {n * 60 + 1},{n * 60 + 40 + n * 37 % 90}p orders.csv"
            steps = rows, f"grep -n ',{n % 9 + 1},' orders.csv | head -40", "cat invoice.py"
            month = calendar.month_name[n % 12 + 1]
            ask(f"Check {month}'s orders", *steps, answer=f"{month} adds up to the cent.")

    backend.respond = respond
    ask("Why is the invoice total off by a cent?", "ls", "cat invoice.py", NOISY, answer=DIAGNOSIS)
    audit(range(audits // 3))
    ask("Fix it", FIX, "python3 -m unittest 2>&1 | tail -3", answer="It rounds once now, and all 401 tests pass.")
    spawn = _call("spawn_agent", task_name="currencies", message="Which currencies do the orders use?")
    ask("Do any orders use another currency?", spawn, _call("wait_agent", timeout_ms=20000), answer="No, only euros.")
    personal.turns_left = 0
    audit(range(audits // 3, audits * 2 // 3))
    main.append(Reply(text="Yes. The last bar is the month with the rounding error."))
    picture = [{"type": "text", "text": "Is this the same bug?"}, {"type": "localImage", "path": "chart.png"}]
    picture[1]["path"] = str(codex.cwd / "chart.png")
    codex.call("turn/start", threadId=codex.thread, input=picture)
    codex.finish()
    codex.compact()
    ask("Delete the old orders", answer="Which of them?")
    last = codex.call("thread/turns/list", threadId=codex.thread, limit=1)["data"][0]["id"]
    codex.call("thread/revert", threadId=codex.thread, beforeTurnId=last)
    ask("Which order is the largest?", "sort -t, -k2 -n orders.csv | tail -300", answer="Order 1,331.")
    audit(range(audits * 2 // 3, audits))
    if branches:
        ask("Write the commit message", answer="Round an invoice once, at the end", model="gpt-5.5")
        codex.thread = codex.call("thread/fork", threadId=codex.thread)["thread"]["id"]
        ask("What if we used Decimal?", answer="Then no rounding error could arise.")
    codex.stop()


def _call(name, **arguments):
    call = {"type": "function_call", "id": f"fc_{name}", "call_id": f"call_{name}", "namespace": "collaboration"}
    return Reply(items=[{**call, "name": name, "arguments": json.dumps(arguments)}])


def _picture(width=240, height=90):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    def pixel(x, y):
        return b"\x3b\x6e\xd8" if x % 40 > 8 and height - y < 20 + x // 40 * 12 else b"\xf4\xf4\xf0"

    rows = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(width)) for y in range(height))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
