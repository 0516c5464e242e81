# Refuse a force push, a change under .github/, and a download that is piped into a shell, before Codex gets the call.
#   [opa] tool_call_url = "http://127.0.0.1:8181/v1/data/codex/tool_calls"
package codex.tool_calls

default allow := false

allow if count(reasons) == 0

reason := concat("; ", reasons) if count(reasons) > 0

actions contains action if some action in input.inference.tool_calls[_].actions

programs contains program if some program in actions[_].programs

pushes contains program if {
	some program in programs
	program.name == "git"
	regex.match("^(push|send-pack)$|[$`*?{]", program.subcommand)
}

pushes contains program if {
	some program in programs
	program.name in {"git-push", "git-send-pack"}
}

# git also takes the start of a long option, such as --force-w, and short ones in a bundle, such as -uf.
reasons contains "force pushes are not allowed" if {
	some push in pushes
	regex.match(`^(--(for|mi).*|-[a-z46]*f[a-z46]*|\+.+)$`, push.words[_])
}

reasons contains "a setting or an alias can hide a force push" if {
	some program in programs
	program.name == "git"
	regex.match(`(?is)alias\.\S+?[ =].*push|remote\.\S+\.(push|mirror)[ =]`, concat(" ", program.words))
}

reasons contains "files under .github/ may not be changed" if {
	regex.match(`(?i)(^|[/\\])\.github([/\\]|$)`, actions[_].files[_])
}

reasons contains "a download may not be piped into a shell" if is_download_piped

reasons contains "spell the command out, with no variable in it" if {
	is_unclear
	not is_download_piped
}

is_download_piped if {
	some action in actions
	action.programs[_].name in {"curl", "wget"}
	some shell in action.programs
	shell.name in {"sh", "bash", "zsh", "dash"}
	shell.is_piped
}

is_unclear if actions[_].is_computed

is_unclear if programs[_].name == ""

is_unclear if {
	some push in pushes
	not push.is_literal
}

# A variable, or a pattern that can match a hidden folder.
is_unclear if {
	some action in actions
	not action.is_literal
	regex.match("[$`]|(^|/)\\.[^/]*[*?\\[{]", action.files[_])
}
