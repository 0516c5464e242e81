"""An earlier commit of mitmcodex as one more target, on this Python and with this environment's libraries."""

import contextlib
import json
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmark import targets
from benchmark.targets import ROOT, BenchError, Target
from mitmcodex.launch.tools import launcher
from mitmcodex.testing import FakeAccount

PREFIX = "commit "
"""How such a target's name starts."""


@contextlib.contextmanager
def commit(backend: Target, revision: str, *arguments: str) -> Iterator[Target]:
    """Started as today's is. Its own command adds the account, since only that knows its store."""
    found = ["git", "rev-parse", "--verify", "--short=7", "--end-of-options", f"{revision}^{{commit}}"]
    name = _run(found, f"Git knows no commit {revision}. A shallow clone needs `git fetch --unshallow`.").strip()
    environment = _install(name)
    python = environment / "bin" / "python"
    with targets.scratch() as home:
        (login := home / "auth.json").write_text(json.dumps(FakeAccount("bench").auth_json()), encoding="utf-8")
        add: list[str | Path] = [python, "-P", "-m", "mitmcodex.cli", "accounts", "add", "bench", "--from", login]
        _run(add, f"Commit {name} could not add an account.", targets.at_home(home))
        script = environment / "source" / "addon" / "codex.py"
        program: list[str | Path] = [python, *launcher("mitmdump")[1:], "-s", script]
        with targets.addon(PREFIX + name, backend, home, program, arguments) as target:
            yield target


def _install(name: str) -> Path:
    """Its environment sees ours after its own, so pip adds only the commit and the libraries that we have dropped."""
    environment = ROOT / ".tools" / f"commit-{name}"
    if not (stamp := environment / "installed").exists():
        print(f"Installing commit {name} into {environment.relative_to(ROOT)}", file=sys.stderr)
        problem, source = f"Could not install commit {name}.", environment / "source"
        _run([sys.executable, "-m", "venv", "--clear", environment], problem)
        _run(["git", "archive", "--prefix=source/", f"--output={environment / 'source.tar'}", name], problem)
        _run(["tar", "-xf", environment / "source.tar", "-C", environment], problem)
        _share_libraries(environment)
        _run([environment / "bin" / "python", "-m", "pip", "install", source], problem)
        stamp.touch()
    _share_libraries(environment)  # the checkout may have moved
    return environment


def _share_libraries(environment: Path) -> None:
    ours = [folder for folder in sys.path if folder.endswith("site-packages")]
    theirs = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    (theirs / "shared.pth").write_text("\n".join(ours), encoding="utf-8")


def _run(command: Sequence[str | Path], problem: str, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise BenchError(f"{problem}\n{done.stderr[-1000:]}")
    return done.stdout
