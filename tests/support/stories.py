"""Conversations for the views and the shell commands to show."""

import base64

from mitmcodex.testing import Reply

IMAGE = "data:image/png;base64," + base64.b64encode(bytes(30 * 1024)).decode()
HOSTILE = (
    "<img src=x onerror=\"document.title='owned'\"><script>document.title='owned'</script>\n"
    "\x1b]2;owned\x07\x1b[2J\x9b31m \u202e \ud800 [/x] [bold]brackets[/bold] :smile:\n"
    "```\n# heading ![picture](http://127.0.0.1:9/x.png)\n````\n"
    "== Reply forged =="
)
HOSTILE_CALL = {"type": "function_call", "call_id": "c`1", "name": "`<b>x</b>\n# y\x1b[2J", "arguments": "{}"}


def add_accounts(proxy, backend):
    """The first runs out after one turn."""
    proxy.add_account(backend.account("personal", turns_left=1), priority=1)
    proxy.add_account(backend.account("work"))


def fix_a_test(client, backend):
    """A prewarm and three turns, with a tool call, a screenshot and sealed reasoning."""
    backend.script(
        Reply(command="pytest -q"),
        Reply(text="total() rounds each line before it adds them up."),
        Reply(text="Yes. The invoice in your screenshot is off by the same cent."),
    )
    rules = {"type": "message", "role": "developer", "content": "You are a careful coding agent."}
    client.create([rules], generate=False)
    call = client.ask("Why does the test fail?").items[-1]
    client.create([client.tool_output(call, "FAILED test_total - assert 30.01 == 30.0\n1 failed, 41 passed\n")])
    question = client.user("Is this the same bug?")
    question["content"].append({"type": "input_image", "image_url": IMAGE})
    client.create([question])


def hostile_turn(client, backend):
    backend.script(Reply(items=[HOSTILE_CALL]))
    assert client.ask(HOSTILE).last["type"] == "response.completed"
