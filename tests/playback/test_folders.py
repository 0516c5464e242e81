import json
import subprocess

import pytest

from mitmcodex.playback.folders import hidden, moved
from tests.support import program

COMMANDS = [
    "printf '%s\\n' /old/x",
    "printf '%s\\n' \"/old/x\"",
    "printf '%s\\n' '/old/x'",
    "true \"it's\" \\' 'a\"b' </dev/null; printf '%s\\n' /old/x",
    "cat <<'END'\n/old/x\nEND",
    "<<'END' printf '%s\\n' /old/x\nEND",
    "cat >/dev/null <<END\nit's\nEND\nprintf '%s\\n' /old/x",
]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("folder", ["/new", "/my project", "/it's", '/a "b" $HOME (1) & é\\n'])
def test_a_shell_reads_the_new_folder_as_one_path_and_the_call_still_matches(command, folder):
    recorded = json.dumps({"cmd": command, "workdir": "/old"})
    live = moved(recorded, {"/old": folder}, is_code=True)
    arguments = json.loads(live)
    done = subprocess.run([program("bash"), "-c", arguments["cmd"]], capture_output=True, encoding="utf-8")
    assert (done.stdout, arguments["workdir"]) == (f"{folder}/x\n", folder)
    assert hidden(live, {folder: "<folder>"}) == hidden(recorded, {"/old": "<folder>"})


def test_a_recorded_folder_is_found_however_the_model_quoted_it():
    script = r'tools.exec_command({cmd: "ls /my\\ app \"/my app/x\""})'
    assert moved(script, {"/my app": "/new"}, is_code=True) == r'tools.exec_command({cmd: "ls /new \"/new/x\""})'
