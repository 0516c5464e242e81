from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.actions import shell
from mitmcodex.usage import commands

_WORDS = st.sampled_from(
    ["-n", "'1,9p; x'", '"a|\\"b\\("', "src/*.py", "2>&1", "$(git log)", "`id`", "> out", "# no", "a=b"]
)
_PARTS = st.tuples(st.sampled_from(["sed", "rg", "cd", "ls", "git", "xargs"]), _WORDS, _WORDS).map(" ".join)


@given(st.lists(st.tuples(_PARTS, st.sampled_from([" && ", " | ", "; ", "\n", " || "])), min_size=1, max_size=3))
def test_a_plain_command_is_named_as_the_parser_would_name_it(parts):
    command = "".join(part + joint for part, joint in parts).rstrip("&|; \n")
    assert commands.family_of(command) == commands._named(shell.read(command).programs, command)
