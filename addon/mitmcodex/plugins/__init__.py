"""Write a plugin: a class that observes, rewrites or denies turns. See docs/plugins.md.

from mitmcodex.plugins import Deny, Plugin

class NoSudo(Plugin):
    def on_tool_call(self, turn, call):
        if any(program.name == "sudo" for action in call.actions for program in action.programs):
            return Deny("sudo is not allowed")
"""

from mitmcodex.actions.action import Action
from mitmcodex.actions.programs import Program
from mitmcodex.conversation.editing import edit_text
from mitmcodex.conversation.reply import Usage
from mitmcodex.conversation.turn import Attempt, Verdict
from mitmcodex.plugins.api import Deny, Plugin, PluginError, Rewrite, Skip
from mitmcodex.plugins.progress import without_timings
from mitmcodex.plugins.trial import Trial, try_plugin
from mitmcodex.plugins.views import Message, Price, Response, Ruling, Tool, ToolCall, ToolOutput
from mitmcodex.plugins.views import TurnView as Turn
from mitmcodex.protocol.items import Item

__all__ = [
    "Action",
    "Attempt",
    "Deny",
    "Item",
    "Message",
    "Plugin",
    "PluginError",
    "Price",
    "Program",
    "Response",
    "Rewrite",
    "Ruling",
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
    "without_timings",
]
