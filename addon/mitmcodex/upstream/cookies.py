"""The cookies that Codex sends back: those of the backend's load balancers, and none that holds a session."""

import re
from collections.abc import Iterable

import aiohttp
import attrs
import httpx
from cachetools import LRUCache

from mitmcodex.protocol.credentials import Credentials
from mitmcodex.upstream.connections import as_yarl

_KEPT = re.compile(r"__cf(_bm|lb|ruid|seq|waitingroom)|__oailb|_cfuvid|cf_(clearance|ob_info|use_ob|chl_.*)")


@attrs.frozen
class Cookies:
    """Keeps cookies in memory, with a jar for each ChatGPT login and origin."""

    _jars: LRUCache[object, aiohttp.CookieJar] = attrs.field(factory=lambda: LRUCache(256))

    def headers(self, credentials: Credentials, url: httpx.URL) -> dict[str, str]:
        """Return the credentials' headers with the kept cookies added. The client's own cookie of a name wins."""
        headers = dict(credentials.headers)
        if jar := self._jars.get(_key(credentials, url)):
            own = [pair.strip() for pair in headers.get("cookie", "").split(";") if pair.strip()]
            taken = {pair.partition("=")[0] for pair in own}
            cookies = jar.filter_cookies(as_yarl(url))
            if kept := [f"{name}={cookie.coded_value}" for name, cookie in cookies.items() if name not in taken]:
                headers["cookie"] = "; ".join(own + kept)
        return headers

    def learn(self, credentials: Credentials, url: httpx.URL, set_cookies: Iterable[str]) -> None:
        wanted = [line for line in set_cookies if _KEPT.fullmatch(line.partition("=")[0].strip())]
        if wanted and not credentials.is_api_key:
            if (key := _key(credentials, url)) not in self._jars:
                self._jars[key] = aiohttp.CookieJar(
                    unsafe=True, quote_cookie=False, treat_as_secure_origin=as_yarl(url)
                )
            self._jars[key].update_cookies_from_headers(wanted, as_yarl(url))


def _key(credentials: Credentials, url: httpx.URL) -> object:
    """Return the key of a login's jar. Teammates share a workspace, so a login outside the pool goes by its token."""
    headers = credentials.headers
    return url.netloc, credentials.account or headers.get("authorization"), headers.get("chatgpt-account-id")
