"""Find Codex, and point one command of it at the proxy through its command line alone."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import attrs
import click

from mitmcodex.channel import HOST
from mitmcodex.launch.home import codex_home
from mitmcodex.launch.programs import which
from mitmcodex.launch.route import CodexRoute
from mitmcodex.launch.system import System, this_system
from mitmcodex.protocol.routes import BASE_PATH

# `codex`, `codex.cmd`, `npx @openai/codex@latest`, or a release's `codex-x86_64-…`.
_CODEX = re.compile(r"codex(@.*|\.(exe|cmd|bat|js)|-(x86_64|aarch64)-.*)?", re.IGNORECASE)
_ELSEWHERE = ("--oss", "--remote", "--cloud")


def find_codex() -> Path | None:
    """Return the Codex that MITMCODEX_CODEX names, else that of `openai-codex-cli-bin`, else the one on PATH."""
    if named := os.environ.get("MITMCODEX_CODEX"):
        return Path(which(named) or named).absolute()  # it may be started in another folder
    with contextlib.suppress(ImportError, FileNotFoundError):
        from codex_cli_bin import bundled_codex_path

        return Path(bundled_codex_path())
    found = which("codex")
    return Path(found) if found else None


@attrs.frozen(slots=False)
class CodexCommand:
    program: Sequence[str]
    """Up to and including Codex itself."""
    arguments: Sequence[str]
    system: System = attrs.field(factory=this_system)

    @classmethod
    def find(cls, command: Sequence[str]) -> "CodexCommand | None":
        for index, word in enumerate(command, start=1):
            if _CODEX.fullmatch(Path(word).name) and not _is_argument(word):
                return cls(command[:index], command[index:])
        return None

    @cached_property
    def route(self) -> CodexRoute:
        """Where this command would send its requests without the proxy."""
        assigned = dict(word.split("=", 1) for word in self.program if "=" in word)  # as in `env CODEX_HOME=… codex`
        environment = {**os.environ, **assigned}
        files = ["config.toml", *(f"{profile}.config.toml" for profile in self._values("-p", "--profile"))]
        user_files = () if "--ignore-user-config" in self._options() else files
        pairs = (override.partition("=") for override in self._values("-c", "--config"))
        overrides = {key.strip(): value.strip(" '\"") for key, _, value in pairs}
        return CodexRoute(codex_home(environment), environment, user_files, overrides, self.system)

    @property
    def draws_on_terminal(self) -> bool:
        return not {"exec", "e", "review", "app-server", "mcp-server"} & set(self._options())

    def refuse_bypass(self) -> None:
        """Refuse a command whose Codex would go around the proxy, and so around its plugins."""
        route = self.route
        if "openai_base_url" in route.overrides:
            raise click.ClickException(
                "-c openai_base_url would take Codex around the proxy. Give that URL to --set codex_upstream=… instead."
            )
        if "openai_base_url" in route.managed.settings:
            raise click.ClickException(
                f"{route.managed.path} sets openai_base_url, which wins over -c and would take Codex around the proxy. "
                "Ask its owner to point it at `mitmcodex serve`."
            )
        if flag := next((flag for flag in _ELSEWHERE if flag in self._options()), None):
            raise click.ClickException(f"With {flag}, Codex would go around the proxy. Leave it out.")
        if route.provider != "openai":
            raise click.ClickException(
                f"Codex's model_provider is {route.provider!r}, which would go around the proxy. Add "
                "`-c model_provider=openai` after `codex`, or point that provider's base_url at `mitmcodex serve`."
            )
        self._direct_host()

    def through(self, port: int, side_port: int | None) -> tuple[list[str], dict[str, str]]:
        """Return the command line that uses the proxy on these ports, and the variables to add.

        Codex calls `-c` deprecated, and has nothing in its place: `app-server` refuses `--profile`.
        """
        host, added = self._direct_host()
        settings = [f"openai_base_url=http://{host}:{port}{BASE_PATH}"]
        if side_port:
            # Were both on one origin, Codex would move inference to the origin that wham/accounts/check names.
            settings.append(f"chatgpt_base_url=http://{host}:{side_port}/backend-api/")
        for name in added:  # The commands that Codex runs get the user's value back.
            if self.route.setting("shell_environment_policy", "set", name) is None:
                value = self.route.variables.environment.get(name, "")
                settings.append(f"shell_environment_policy.set.{name}={json.dumps(value)}")
        return [*self.program, *(part for setting in settings for part in ("-c", setting)), *self.arguments], added

    def _direct_host(self) -> tuple[str, dict[str, str]]:
        """Return a name for loopback that Codex reaches without the user's proxy, and the variables it needs."""
        for host in (HOST, "localhost"):
            added = self.route.variables.exempting(host)
            is_assigned = any(word.partition("=")[0] in added for word in self.program)
            effective = self.route if is_assigned else self.route.with_variables(added)
            if not effective.variables.would_proxy_loopback(host):
                return host, added
        place = "the command line" if is_assigned else self.route.env_file
        other = self.route.variables.proxy_variable("http") or "the system's proxy"
        raise click.ClickException(
            f"Codex would go around the proxy, and hand its login to {other} in the clear. "
            f"Add {HOST} to NO_PROXY in {place}, which wins over the environment."
        )

    def _options(self) -> list[str]:
        """Return Codex's arguments up to `--`, with `--name=value` and `-xvalue` split in two."""
        options: list[str] = []
        for word in itertools.takewhile(lambda word: word != "--", self.arguments):
            joined = re.fullmatch(r"(--[a-z-]+)=(.*)|(-[cp])=?(.+)", word, re.DOTALL)
            options += [part for part in joined.groups() if part is not None] if joined else [word]
        return options

    def _values(self, *flags: str) -> list[str]:
        return [value for flag, value in itertools.pairwise(self._options()) if flag in flags]


def refuse_shell_script(command: Sequence[str]) -> None:
    """Refuse a command such as `bash -lc codex`, where the arguments that we add would never reach Codex."""
    for flag, script in itertools.pairwise(command):
        if CodexCommand.find([flag]):
            return  # what follows is Codex's
        is_script = re.fullmatch(r"-[a-z]*c", flag) and "OPENAI_BASE_URL" not in script
        if is_script and CodexCommand.find(re.split(r"[\s;&|()]+", script)):
            raise click.ClickException(
                "Inside a shell's script, Codex would go around the proxy. Put `codex` itself after `--`, "
                "or give it `-c openai_base_url=$OPENAI_BASE_URL` in the script."
            )


def _is_argument(word: str) -> bool:
    """Whether a word only ends like Codex's name, as `CODEX_HOME=/srv/codex` or the folder `tests/codex` do."""
    if which(word):
        return False
    return "=" in word or " " in word or (Path(word).name != word and Path(word).is_dir())
