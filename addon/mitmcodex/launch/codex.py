"""Find Codex, and point one command of it at the proxy through its command line alone."""

import contextlib
import itertools
import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from mitmcodex.launch.proxy import HOST
from mitmcodex.protocol.jsontext import as_object
from mitmcodex.protocol.text import decode_saved

# `codex`, `codex.cmd`, `npx @openai/codex@latest`, or a release's `codex-x86_64-…`.
_CODEX = re.compile(r"codex(@.*|\.(exe|cmd|js)|-(x86_64|aarch64)-.*)?", re.IGNORECASE)
CA_VARIABLES = ("CODEX_CA_CERTIFICATE", "SSL_CERT_FILE")
_ELSEWHERE = ("--oss", "--remote", "--cloud")


def codex_home(environment: Mapping[str, str] = os.environ) -> Path:
    return Path(environment.get("CODEX_HOME") or Path.home() / ".codex")


def trusted_ca(environment: Mapping[str, str] = os.environ) -> str | None:
    """The file of certificates that Codex trusts besides the system's."""
    return next(filter(None, map(environment.get, CA_VARIABLES)), None)


def find_codex() -> Path | None:
    """The Codex that MITMCODEX_CODEX names, or the one from the `openai-codex-cli-bin` package, or the one on PATH."""
    if named := os.environ.get("MITMCODEX_CODEX"):
        return Path(named)
    with contextlib.suppress(ImportError, FileNotFoundError):
        from codex_cli_bin import bundled_codex_path

        return Path(bundled_codex_path())
    found = shutil.which("codex")
    return Path(found) if found else None


@attrs.frozen
class CodexCommand:
    program: Sequence[str]
    """Up to and including Codex itself."""
    arguments: Sequence[str]

    @classmethod
    def find(cls, command: Sequence[str]) -> "CodexCommand | None":
        for index, word in enumerate(command, start=1):
            if _CODEX.fullmatch(Path(word).name) and not _is_argument(word):
                return cls(command[:index], command[index:])
        return None

    def refuse_bypass(self) -> None:
        """Codex would work as usual in these cases, with nothing recorded and no plugin asked."""
        overrides = self._overrides()
        if "openai_base_url" in overrides:
            raise click.ClickException(
                "-c openai_base_url would take Codex around the proxy. Give that URL to --set codex_upstream=… instead."
            )
        if flag := next((flag for flag in _ELSEWHERE if flag in self._options()), None):
            raise click.ClickException(f"With {flag}, Codex would go around the proxy. Leave it out.")
        providers = [layer["model_provider"] for layer in (*self._configs(), overrides) if "model_provider" in layer]
        if providers and providers[-1] != "openai":
            raise click.ClickException(
                f"Codex's model_provider is {providers[-1]!r}, which would go around the proxy. Add "
                "`-c model_provider=openai` after `codex`, or point that provider's base_url at `mitmcodex serve`."
            )

    def through(self, url: str, usage_url: str | None) -> tuple[list[str], dict[str, str]]:
        """The command line, and the variables to add to its environment.

        Codex calls `-c` deprecated, and has nothing in its place: `app-server` refuses `--profile`.
        """
        settings = [f"openai_base_url={url}/backend-api/codex"]
        if usage_url:
            # Were both on one origin, Codex would move inference to the origin that wham/accounts/check names.
            settings.append(f"chatgpt_base_url={usage_url}/backend-api/")
        added = loopback_exemption(os.environ)
        policies = [as_object(config.get("shell_environment_policy")) for config in self._configs()]
        for name in added:  # The commands that Codex runs get the user's value back.
            if not any(name in as_object(policy.get("set")) for policy in policies):
                settings.append(f"shell_environment_policy.set.{name}={json.dumps(os.environ.get(name, ''))}")
        return [*self.program, *(part for setting in settings for part in ("-c", setting)), *self.arguments], added

    def _options(self) -> list[str]:
        """With `--name=value` and `-xvalue` split in two."""
        options: list[str] = []
        for word in itertools.takewhile(lambda word: word != "--", self.arguments):
            joined = re.fullmatch(r"(--[a-z-]+)=(.*)|(-[cp])=?(.+)", word, re.DOTALL)
            options += [part for part in joined.groups() if part is not None] if joined else [word]
        return options

    def _values(self, *flags: str) -> list[str]:
        return [value for flag, value in itertools.pairwise(self._options()) if flag in flags]

    def _overrides(self) -> dict[str, str]:
        pairs = (override.partition("=") for override in self._values("-c", "--config"))
        return {key.strip(): value.strip(" '\"") for key, _, value in pairs}

    def _configs(self) -> Iterator[dict[str, Any]]:
        """Later ones win. A file that cannot be read is Codex's to complain about."""
        if "--ignore-user-config" in self._options():
            return
        assigned = dict(word.split("=", 1) for word in self.program if "=" in word)  # as in `env CODEX_HOME=… codex`
        home = codex_home({**os.environ, **assigned})
        for name in ("config.toml", *(f"{profile}.config.toml" for profile in self._values("-p", "--profile"))):
            with contextlib.suppress(OSError, ValueError):
                yield tomllib.loads(decode_saved((home / name).read_bytes()))


def refuse_shell_script(command: Sequence[str]) -> None:
    """In `bash -lc codex`, the words after the script never reach Codex."""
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
    """Such as `CODEX_HOME=/srv/codex`, the folder `tests/codex`, or the script in `sh -c 'cd src; bin/codex'`."""
    if shutil.which(word):
        return False
    return "=" in word or " " in word or (Path(word).name != word and Path(word).is_dir())


def loopback_exemption(environment: Mapping[str, str]) -> dict[str, str]:
    """Codex sends even a loopback request, with its login in the clear, to HTTP_PROXY unless NO_PROXY says not to."""
    if not any(value for name, value in environment.items() if name.upper() in ("HTTP_PROXY", "ALL_PROXY")):
        return {}
    name = "no_proxy" if "no_proxy" in environment and "NO_PROXY" not in environment else "NO_PROXY"
    hosts = [host.strip() for host in environment.get(name, "").split(",") if host.strip()]
    return {} if HOST in hosts else {name: ",".join([*hosts, HOST])}
