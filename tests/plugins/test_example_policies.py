"""The example policies, in Python and in Rego, give one verdict for a command in every shape of call."""

import json

import pytest

from tests.plugins.support import configured, opa_server, run, stream_of, user
from tests.support import EXAMPLES

PATCH = "*** Begin Patch\n*** Update File: {}\n{}@@\n-a\n+b\n*** End Patch"
FORCE_PUSHES = [
    "git push --force",
    "git push origin +main",
    "git push -uf origin main",
    "git push origin main --force-with-lease=main:abc",
    "git push --mirror",
    "git -C app -c a=b push -f",
    "/usr/bin/git pu''sh \\\n --for\"ce\"",
    "cd app && sudo -u ci env A=1 timeout 5 git push -f",
    "bash -c 'git push -f'",
    "echo $(git push -f)",
    "eval git push -f",
    "sh <<'EOF'\ngit push -f\nEOF",
    "F=--force; git push $F",
    "git push -{f,u}",
    "$GIT push -f",
    "echo -f | xargs git push",
    "git -c alias.up='push -f' up",
    "git push > log --force",
    "env -S 'git push -f'",
    "env -S'git push -f'",
    "env --split-string='git push -f'",
    "flock /tmp/lock uv run --with x git push -f",
    "git submodule foreach --recursive 'git push -f'",
    "git rebase -x 'git push -f' main",
    "trap 'git push -f' EXIT",
    "source <(echo git push -f)",
    "bash -o errexit <<< 'git push -f'",
    "/usr/lib/git-core/git-push -f",
    "pwsh -Command GIT.EXE push -f",
]
GITHUB_EDITS = [
    "echo x >> .github/CODEOWNERS",
    "sed -i s/a/b/ ./docs/../.github/workflows/ci.yml",
    "cd .github && rm ci.yml",
    "cp ci.yml .GitHub/workflows/",
    "git mv .github old",
    "rm -rf .git*",
    "D=.github; tee $D/x",
    f"apply_patch <<'EOF'\n{PATCH.format('.github/ci.yml', '')}\nEOF",
    f"apply_patch '{PATCH.format('ci.yml', '*** Move to: .github/ci.yml\n')}'",
]
HARMLESS = [
    "git push origin main && rm -f x",
    "git push --follow-tags -u origin fix-f",
    "git commit -m 'never git push --force'",
    "rg 'git push -f' .github # git push -f",
    "git fetch -f origin +main:main",
    "cat .github/ci.yml > ci.github.yml",
    "cp .github/ci.yml /tmp/ && rm *.pyc",
    "echo $HOME",
    "source .venv/bin/activate && git log --grep alias.push",
    f"apply_patch <<'EOF'\n{PATCH.format('docs/github.md', '+git push -f > .github/x\n')}\nEOF",
]


def function(name, **arguments):
    return {"type": "function_call", "call_id": "c", "name": name, "arguments": json.dumps(arguments)}


def custom(name, text):
    return {"type": "custom_tool_call", "call_id": "c", "name": name, "input": text}


def shapes(command):
    yield function("exec_command", cmd=command)
    yield function("shell", command=["bash", "-lc", command])
    yield custom("exec", f"const r = await tools.exec_command({{ cmd: {json.dumps(command)} }});\ntext(r.output);")


@pytest.fixture(scope="module")
def opa():
    with opa_server() as url:
        yield url


@pytest.fixture(params=["python", "rego"])
async def denies(request, tmp_path):
    if request.param == "rego":
        toml = f"[opa]\ntool_call_url = '{request.getfixturevalue('opa')}/codex/tool_calls'"
    else:
        toml = "".join(f"[{name}]\nuse = '{EXAMPLES / name}.py'\n" for name in ("no_force_push", "no_github_edits"))
    chain = configured(tmp_path, toml)

    async def ask(call):
        result = await run(chain, [user("hi")], stream_of(call))
        assert "error" not in dict(result.verdicts)
        return bool(result.denial)

    yield ask
    await chain.aclose()


async def test_commands_get_the_right_verdict(denies):
    for commands, is_denied in ((FORCE_PUSHES + GITHUB_EDITS, True), (HARMLESS, False)):
        assert [call for each in commands for call in shapes(each) if await denies(call) != is_denied] == []


async def test_other_ways_to_run_or_to_edit_are_judged_too(denies):
    denied = [
        custom("apply_patch", PATCH.format(".github/ci.yml", "")),
        custom("exec", f"await tools.apply_patch({json.dumps(PATCH.format('.github/ci.yml', ''))})"),
        custom("exec", "await tools.apply_patch(load('patch'))"),
        custom("exec", "await tools.exec_command({cmd: ['git', 'push', '-f'].join(' ')})"),
        custom("exec", "await tools['exec_' + 'command']({cmd: 'git push -f'})"),
        custom("exec", "await tools.exec_command({cmd: 'git push -f'"),
        function("exec_command", cmd="rm ci.yml", workdir="/app/.github"),
        function("write_stdin", session_id=1, chars="git push -f\n"),
    ]
    allowed = [
        function("write_stdin", session_id=1, chars=""),
        function("update_plan", plan=[{"step": "git push --force"}]),
        custom("exec", "text('git push --force')"),
    ]
    assert [await denies(call) for call in denied + allowed] == [True] * len(denied) + [False] * len(allowed)
