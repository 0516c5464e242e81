import re

from mitmcodex.plugins import Deny, Plugin, ToolCall, Turn


class NoForcePush(Plugin):
    def on_tool_call(self, turn: Turn, call: ToolCall) -> Deny | None:
        # No \b before git: the command is quoted, so a line starts after the "n" of an escape.
        if re.search(r"git\b.*\bpush\b.* (--force|-f)\b", call.arguments):
            return Deny("force pushes are not allowed")
        return None
