# Refuse a command that pipes a download into a shell, before Codex gets it.
#   [opa] tool_call_url = "http://127.0.0.1:8181/v1/data/codex/tool_calls"
package codex.tool_calls

default allow := false

allow if not reason

reason := "a download may not be piped into a shell" if {
	some call in input.inference.tool_calls

	# No \b before curl: the command is quoted, so a line starts after the "n" of an escape.
	regex.match(`(curl|wget)\b[^|]*\|\s*(sudo\s+)?(ba|z)?sh\b`, call.arguments)
}
