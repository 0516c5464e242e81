# Allow only some models. The decision is a bool.
#   codex_opa_url=http://127.0.0.1:8181/v1/data/codex/models/allow
package codex.models

default allow := false

allow if input.inference.model in {"gpt-5.5", "gpt-6.1-sol"}
