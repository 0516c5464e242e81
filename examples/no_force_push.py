import re

from mitmcodex.plugins import Deny, Plugin, ToolCall, Turn


class NoForcePush(Plugin):
    def on_tool_call(self, turn: Turn, call: ToolCall) -> Deny | None:
        if re.search(r"\bgit\b.*\bpush\b.* (--force|-f)\b", call.arguments):
            return Deny("force pushes are not allowed")
        return None
