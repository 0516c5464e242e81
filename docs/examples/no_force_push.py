import re

from mitmcodex.plugins import Deny, Plugin, Program, ToolCall, Turn

# git also takes the start of a long option, such as --force-w, and short ones in a bundle, such as -uf.
FORCES = re.compile(r"--(for|mi).*|-[a-z46]*f[a-z46]*|\+.+").fullmatch
SETS_UP_A_PUSH = re.compile(r"alias\.\S+?[ =].*push|remote\.\S+\.(push|mirror)[ =]", re.IGNORECASE | re.DOTALL).search


class NoForcePush(Plugin):
    def on_tool_call(self, turn: Turn, call: ToolCall) -> Deny | None:
        for program in (program for action in call.actions for program in action.programs):
            if not program.name or (may_push(program) and not program.is_literal):
                return Deny("this may be a force push. Spell the command out, with no variable in it")
            if may_push(program) and any(FORCES(word) for word in program.words):
                return Deny("force pushes are not allowed")
            if program.name == "git" and SETS_UP_A_PUSH(" ".join(program.words)):
                return Deny("a setting or an alias can hide a force push")
        return None


def may_push(program: Program) -> bool:
    subcommand = program.subcommand if program.name == "git" else program.name.partition("git-")[2]
    return bool(re.search(r"^(push|send-pack)$|[$`*?{]", subcommand))
