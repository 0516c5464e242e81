"""Find what the model had Codex do, and how it ended: commands, patches and calls to other tools. No I/O.

Commands and scripts are parsed, never run. What cannot be told is `unknown`. The parsers load on first use.
"""
