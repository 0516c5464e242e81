"""Write a plugin: a class that observes, rewrites or denies turns. See docs/plugins.md.

from mitmcodex.plugins import Deny, Plugin

class NoForcePush(Plugin):
    def on_tool_call(self, turn, call):
        if "push --force" in call.arguments:
            return Deny("force pushes are not allowed")
"""

from mitmcodex.conversation.reply import Usage
from mitmcodex.conversation.turn import Verdict
from mitmcodex.plugins.api import Deny, Plugin, Rewrite, Skip
from mitmcodex.plugins.editing import edit_text
from mitmcodex.plugins.trial import Trial, try_plugin
from mitmcodex.plugins.views import Message, Response, Tool, ToolCall, ToolOutput
from mitmcodex.plugins.views import TurnView as Turn
from mitmcodex.protocol.items import Item

__all__ = [
    "Deny",
    "Item",
    "Message",
    "Plugin",
    "Response",
    "Rewrite",
    "Skip",
    "Tool",
    "ToolCall",
    "ToolOutput",
    "Trial",
    "Turn",
    "Usage",
    "Verdict",
    "edit_text",
    "try_plugin",
]
