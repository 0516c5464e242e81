import httpx
from click.testing import CliRunner

from mitmcodex.cli.accounts.command import accounts


def tries(backend):
    return [(turn.account, turn.status) for turn in backend.turns]


def command(*arguments, status=0):
    """`mitmcodex accounts …`, without the cost of a process."""
    done = CliRunner().invoke(accounts, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def call(proxy, login, route, body=None, headers=None):
    method, url = "GET" if body is None else "POST", f"{proxy.url}/backend-api/{route}"
    return httpx.request(method, url, json=body, headers=login.headers | (headers or {}), timeout=20)


def kill(proxy):
    proxy.process.kill()
    proxy.process.wait()
