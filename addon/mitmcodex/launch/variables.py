"""The environment variables that decide how Codex reaches a URL, read as Codex reads them.

The system's own proxy settings fill in for HTTP_PROXY, HTTPS_PROXY and NO_PROXY, each where it is unset.
"""

import contextlib
import ipaddress
from collections.abc import Mapping
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import attrs
from yarl import URL

from mitmcodex.launch.system import System, this_system
from mitmcodex.protocol.addresses import is_loopback

CA_VARIABLES = ("CODEX_CA_CERTIFICATE", "SSL_CERT_FILE")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


@attrs.frozen
class NetworkVariables:
    environment: Mapping[str, str] = attrs.field(repr=False)
    system: System = attrs.field(factory=this_system)

    @property
    def all(self) -> dict[str, str]:
        names = (*_PROXY_VARIABLES, *CA_VARIABLES)
        return {name: value for name, value in self.environment.items() if name.upper() in names}

    @property
    def ca_variable(self) -> str | None:
        return next(filter(self.environment.get, CA_VARIABLES), None)

    @property
    def ca_file(self) -> str | None:
        """The file of certificates that Codex trusts besides the system's."""
        return self.environment.get(self.ca_variable or "")

    @property
    def exempt_hosts(self) -> list[str]:
        return self._no_proxy or self.system.exempt_hosts

    @property
    def from_system(self) -> dict[str, str]:
        """The system's proxies that apply, as variables."""
        schemes = [scheme for scheme in ("http", "https") if self._uses_system(scheme)]
        return {f"{scheme.upper()}_PROXY": self.system.proxies[scheme] for scheme in schemes}

    @property
    def _no_proxy(self) -> list[str]:
        return [host.strip() for host in self.environment.get(self.spelling("NO_PROXY"), "").split(",") if host.strip()]

    def spelling(self, name: str) -> str:
        """The case in which Codex finds a variable. It tries the upper case first, where Python prefers the lower."""
        return name.lower() if not self.environment.get(name) and self.environment.get(name.lower()) else name

    def proxy_variable(self, scheme: str) -> str | None:
        """The name of the variable that gives the proxy for this scheme, if one does."""
        if self._uses_system(scheme):
            return None
        return next(filter(self.environment.get, map(self.spelling, (f"{scheme.upper()}_PROXY", "ALL_PROXY"))), None)

    def proxy(self, scheme: str) -> str | None:
        name = self.proxy_variable(scheme)
        value = self.environment[name] if name else self.system.proxies.get(scheme)
        return value and (value if "://" in value else f"http://{value}")

    def proxy_for(self, url: str) -> str | None:
        """The proxy that Codex would reach this URL through, or None if it would go direct."""
        target = URL(url)
        if is_loopback(target.host or "") and self._uses_system(target.scheme):
            return None
        return None if self.is_exempt(target.host or "") else self.proxy(target.scheme)

    def is_exempt(self, host: str) -> bool:
        return any(proxy_bypass_environment(host, {"no": each}) or _is_in(host, each) for each in self.exempt_hosts)

    def would_proxy_loopback(self, host: str) -> bool:
        """Whether Codex would hand a request for this loopback host to a proxy, with its login in the clear.

        Only the host itself or `*` in NO_PROXY prevents that. A range such as 127.0.0.0/8 exempts a POST, but not the
        socket, and the system's bypass list cannot be relied on either.
        """
        return bool(self.proxy("http")) and {host, "*"}.isdisjoint(self._no_proxy)

    def exempting(self, host: str) -> dict[str, str]:
        """The variable to add, if any, so that Codex reaches this loopback host directly.

        A system's proxy can be switched on at any time, so there the host is always exempted.
        """
        may_be_proxied = self.proxy("http") or self.system.has_proxy_settings
        if not (may_be_proxied and {host, "*"}.isdisjoint(self._no_proxy)):
            return {}
        return {self.spelling("NO_PROXY"): ",".join([*self.exempt_hosts, host])}

    def _uses_system(self, scheme: str) -> bool:
        return scheme in self.system.proxies and not self.environment.get(self.spelling(f"{scheme.upper()}_PROXY"))


def _is_in(host: str, network: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    return False
