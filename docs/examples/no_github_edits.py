import re

from mitmcodex.plugins import Deny, Plugin, ToolCall, Turn

# Some file systems ignore case, and Windows takes either slash.
IS_UNDER_GITHUB = re.compile(r"(^|[/\\])\.github([/\\]|$)", re.IGNORECASE).search
# A variable, or a pattern that can match a hidden folder.
MAY_BE_ANYWHERE = re.compile(r"[$`]|(^|/)\.[^/]*[*?[{]").search


class NoGithubEdits(Plugin):
    def on_tool_call(self, turn: Turn, call: ToolCall) -> Deny | None:
        for action in call.actions:
            if any(IS_UNDER_GITHUB(file) for file in action.files):
                return Deny("files under .github/ may not be changed")
            is_unread = action.is_computed or any(not program.name for program in action.programs)
            if is_unread or (not action.is_literal and any(MAY_BE_ANYWHERE(file) for file in action.files)):
                return Deny("this may change a file under .github/. Spell out the command and its paths")
        return None
