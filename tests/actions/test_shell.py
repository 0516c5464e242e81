"""What a shell command starts and changes. Real bash is the judge of its words."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.actions.action import Action
from tests.support import program


def command(text, folder=""):
    return Action("command", text, folder=folder)


def started(text):
    return [" ".join(each.words) if each.name else "?" for each in command(text).programs]


@pytest.mark.parametrize(
    ("text", "programs"),
    [
        ("git push origin main && rm -f x", ["git push origin main", "rm -f x"]),
        ("echo 'git push -f' # git push -f", ["echo git push -f"]),
        ("A=1 git push >/dev/null --force 2>&1", ["git push --force"]),
        ("git pu\\\nsh \\\n  -f", ["git push -f"]),
        ("for f in a b; do (cd $f; make); done", ["cd $f", "make"]),
        ('echo "$(git push -f)"', ["echo $(git push -f)", "git push -f"]),
        ("cat <<'E' > f && ls\nrm -rf /\nE\npwd", ["cat", "ls", "pwd"]),
        ("cat <<E\n$(rm x)\nE", ["cat", "rm x"]),
        ("bash -lc 'a; b'", ["bash -lc a; b", "a", "b"]),
        ("sh <<'E'\na\nE", ["sh", "a"]),
        ("eval 'a b'", ["eval a b", "a b"]),
        ("sudo -u me timeout 5 a", ["sudo -u me timeout 5 a", "timeout 5 a", "a"]),
        ("ls | xargs -n 1 rm", ["ls", "xargs -n 1 rm", "rm $(…)"]),
        ("command -v git", ["command -v git"]),
        ("curl x | sh", ["curl x", "sh", "?"]),
        ("$GIT push", ["?"]),
        ("ls; (", ["ls", "?"]),
        ("a | b | c\nd -f 2>&1\ne | f | g # note \\\nh > x", ["a", "b", "c", "d -f", "e", "f", "g", "h"]),
        ("a\n\\b -f", ["a", "b -f"]),
        ("bash -euo pipefail <<'E'\na\nE", ["bash -euo pipefail", "a"]),
        ("sudo -Eu me a", ["sudo -Eu me a", "a"]),
        ("cat <<E\n`a`\nE\ncat <<'E'\n`b`\nE", ["cat", "a"]),
        ("bash < <(a)", ["bash", "?", "a"]),
        ("apply_patch < p", ["apply_patch", "?"]),
        ("cat <<'E'\n" + "|a|b|c|d|\n" * 300 + "E", ["cat"]),
    ],
)
def test_every_program_is_found_wherever_it_stands(text, programs):
    assert list(dict.fromkeys(started(text))) == programs


@pytest.mark.parametrize("text", ["a $x", 'a "${x}"', "a `b`", "a *.py", "a --f{o,}rce", "a > $x", "a $((1))", "a ("])
def test_what_the_shell_computes_is_not_literal(text):
    assert (command(text).is_literal, command("a '$x *' \\* {} > f").is_literal) == (False, True)


def test_literal_words_are_what_bash_hands_to_the_program():
    spellings = r"""a 'b c' "d\"e\$" f\ g h'i'"j" $'k\tl\x41' "" -m="x y" é "a
b" 1 {} "\q" a#b @{u}"""
    printer = f"{sys.executable} -c 'import json, sys; print(json.dumps(sys.argv[1:]))' {spellings}"
    seen = json.loads(subprocess.run([program("bash"), "-c", printer], capture_output=True, check=True).stdout)
    (found,) = command(printer).programs
    assert (list(found.words[3:]), found.is_literal) == (seen, True)


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("echo a > x; echo b >> y 2> z; ls > /dev/null 2>&1 < in", ["x", "y", "z"]),
        ("{ a; b; } > x; a >& y; b >&2", ["x", "y"]),
        ("curl -s -o x u; wget -O - u; sort --output=y z; cp --target-directory=d e", ["x", "y", "d/e"]),
        ("git checkout main; git checkout HEAD -- x; git restore y; git restore --staged kept", ["x", "y"]),
        ("git apply <<'E'\n--- a/x\n+++ b/x\n@@\n-a\n+b\n--- a/y\n+++ /dev/null\n@@\n-c\nE", ["x", "y"]),
        ("git apply --check <<'E'\n--- a/x\n+++ b/x\nE", []),
        ("cd a; cd -; rm x; pushd b; pushd c; popd; rm y; cd; rm z", ["x", "b/y", "~/z"]),
        (
            "git checkout old x; git checkout -b new main; curl -sSLo y u; patch z p; find d -delete",
            ["x", "y", "z", "d/*"],
        ),
        ("perl -Ilib t.pl x; perl -Mstrict -ne p x; f() { a; } > y", ["y"]),
        ("env -C d rm x; rm y", ["d/x", "y"]),
        ("a | tee -a x y", ["x", "y"]),
        ("sed -i 's/a/b/' x y; sed -i '' -e s/a/b/ z; sed -n 1p kept", ["x", "y", "z"]),
        ("perl -pi -e 's/a/b/' x; perl -0777pi -e 's/a/b/' y", ["x", "y"]),
        ("rsync -a a/ b/; rsync -a c d/; git -C e checkout .", ["b", "d/c", "e"]),
        ("rm -rf -- -x y; git rm z; git rm --cached kept", ["-x", "y", "z"]),
        ("mv a b; cp c d/; git -C e mv f g", ["a", "b", "d/c", "e/f", "e/g"]),
        ("(cd a && touch x); cd b; touch ../y z", ["a/x", "y", "b/z"]),
        ("sudo sh -c 'echo > /etc/x'", ["/etc/x"]),
        ("cat x; grep '>' y; python make.py; echo 'rm z'", []),
    ],
)
def test_files_are_those_that_the_command_itself_names(text, files):
    assert list(command(text).files) == files


def test_a_here_document_gives_the_lines_of_the_file():
    (change,) = command("cat > t.py <<'E'\n  def test():\n    assert True\nE", "/app").changes
    assert (change.path, change.diff, change.added) == ("/app/t.py", "+  def test():\n+    assert True", 2)


@pytest.mark.parametrize(
    "unit", ["$(", "(", '"$(a ', "} fi ) ;; ", "a | ", "a && ", "env ", "eval ", "a;" * 100, "|a|\n", "a || ", "rm a "]
)
def test_a_huge_or_deep_command_is_given_up_on(unit):
    """Unbounded, some of these take a minute or overflow the stack."""
    assert not command(unit * 20_000 + "a").is_literal


@given(st.lists(st.sampled_from([*"ab '\"\\$(){}<>|&;\n`#*", "<<E\n", "\nE\n", "cd ", "sh -c ", "mv ", "\ud800"])))
def test_no_command_raises(pieces):
    action = command("".join(pieces))
    assert action.is_literal <= all(each.is_literal for each in action.programs)
    assert all(isinstance(path, str) for path in action.files)
