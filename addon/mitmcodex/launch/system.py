"""What the operating system adds to Codex's environment: a proxy of its own, and names that ignore case."""

import contextlib
import re
import sys
import urllib.request
from collections.abc import Mapping
from functools import cache

import attrs

_INTERNET_SETTINGS = r"Software\Microsoft\Windows\CurrentVersion\Internet Settings"


@attrs.frozen
class System:
    ignores_case: bool = False
    """Whether `https_proxy` and `HTTPS_PROXY` are one variable, as on Windows."""
    has_proxy_settings: bool = False
    """Whether Codex asks the system for a proxy where no variable names one, as on Windows and macOS."""
    proxies: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """The system's proxy for each scheme."""
    bypass: str = ""
    """The hosts that Windows reaches directly, as the registry lists them."""

    def spelling(self, name: str) -> str:
        """Return a variable's name as `os.environ` would hold it."""
        return name.upper() if self.ignores_case else name

    @property
    def exempt_hosts(self) -> list[str]:
        """The bypass list in the terms of NO_PROXY."""
        return [_as_no_proxy(entry) for entry in re.findall(r"[^;,\s]+", self.bypass) if not entry.startswith("<")]


@cache
def this_system() -> System:
    if sys.platform == "win32":
        import winreg

        proxies, bypass = urllib.request.getproxies_registry(), ""  # type: ignore[attr-defined]
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, _INTERNET_SETTINGS) as key:
            bypass = str(winreg.QueryValueEx(key, "ProxyOverride")[0]) if proxies else ""
        usable = {scheme: url for scheme, url in proxies.items() if url.startswith("http")}  # not `socks=HOST`
        return System(ignores_case=True, has_proxy_settings=True, proxies=usable, bypass=bypass)
    if sys.platform == "darwin":
        proxies = urllib.request.getproxies_macosx_sysconf()  # type: ignore[attr-defined]
        return System(has_proxy_settings=True, proxies=proxies)
    return System()


def _as_no_proxy(entry: str) -> str:
    """Turn `*.corp` into `corp`, and `10.1.*` into `10.1.0.0/16`."""
    if match := re.fullmatch(r"((?:\d+\.){1,3})\*(\.\*)*", entry):
        known = match[1].count(".")
        return f"{match[1]}{'.'.join('0' * (4 - known))}/{8 * known}"
    return entry.removeprefix("*.")
