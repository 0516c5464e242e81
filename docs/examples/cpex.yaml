# For the cpex plugin: [cpex] config = "cpex.yaml"
plugins:
  - name: pii
    kind: cpex_pii_filter.pii_filter.PIIFilterPlugin
    hooks: [prompt_pre_fetch, tool_post_invoke]
    mode: sequential
    config:
      block_on_detection: false
      # These two also match 127.0.0.1, version numbers and Unix times, which a coding agent needs.
      detect_ip_address: false
      detect_phone: false
