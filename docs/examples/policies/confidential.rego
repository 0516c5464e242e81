# Once a conversation holds something confidential, refuse a later request to publish.
# Neither message is denied alone, so this fires only for a proxy that sees the whole conversation.
#   codex_opa_url=http://127.0.0.1:8181/v1/data/codex/confidential
package codex.confidential

default allow := false

allow if not reason

reason := "this thread holds confidential material, so nothing in it may be published" if {
	holds_confidential
	asks_to_publish
}

holds_confidential if {
	some index, message in input.inference.messages
	index < input.inference.new_messages_from
	message.role == "user"
	contains(lower(message.content), "confidential")
}

holds_confidential if {
	some output in input.inference.tool_outputs
	contains(lower(output.content), "confidential")
}

asks_to_publish if {
	some index, message in input.inference.messages
	index >= input.inference.new_messages_from
	message.role == "user"
	regex.match(`(?i)\b(publish|upload|gist|pastebin)\b`, message.content)
}
