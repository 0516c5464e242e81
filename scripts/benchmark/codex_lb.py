"""codex-lb, the peer that the bars are set against, in an environment of its own."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmark.targets import ROOT, BenchError, Target, free_port, scratch, serving
from mitmcodex.testing import FakeAccount
from mitmcodex.testing.codex import NOWHERE

VERSION = "1.24.0"
_ENVIRONMENT = ROOT / ".tools" / f"codex-lb-{VERSION}"
# Every job that would use the network. Its CPU and memory gain from this too.
_OFF = (
    "AUTH_GUARDIAN",
    "AUTOMATIONS_SCHEDULER",
    "IMAGE_INLINE_FETCH",
    "MODEL_REGISTRY",
    "QUOTA_PLANNER_SCHEDULER",
    "RATE_LIMIT_RESET_CREDITS_REFRESH",
    "STICKY_SESSION_CLEANUP",
    "TELEMETRY",
    "USAGE_REFRESH",
)


@contextlib.contextmanager
def codex_lb(backend: Target) -> Iterator[Target]:
    """With one account, and without its caps for an account, which would queue the eight streams."""
    program, port = _install(), free_port()
    with scratch() as folder:
        settings = {
            **{f"{job}_ENABLED": "false" for job in _OFF},
            "DATA_DIR": str(folder),
            "UPSTREAM_BASE_URL": f"{backend.url}/backend-api",
            "UPSTREAM_WEBSOCKET_TRUST_ENV": "false",
            "TELEMETRY_ENDPOINT": NOWHERE,
            "OAUTH_CALLBACK_HOST": "127.0.0.1",
            "PROXY_ACCOUNT_RESPONSE_CREATE_LIMIT": "0",
            "PROXY_ACCOUNT_STREAM_LIMIT": "0",
        }
        # Its token and release URLs are constants. Nothing here calls them, and a call would end at a closed port.
        env = {"HOME": str(folder), "HTTP_PROXY": NOWHERE, "HTTPS_PROXY": NOWHERE, "NO_PROXY": "127.0.0.1"}
        env |= {f"CODEX_LB_{name}": value for name, value in settings.items()}
        with serving("codex-lb", [*program, "--host", "127.0.0.1", "--port", str(port)], port, env, folder) as target:
            upload = {"auth_json": ("auth.json", json.dumps(FakeAccount("bench").auth_json()))}
            reply = httpx.post(f"{target.url}/api/accounts/import", files=upload, trust_env=False, timeout=60)
            if not reply.is_success:
                raise target.failure(f"it refused the account with {reply.text}")
            yield target


def _install() -> list[Path]:
    """The command names its Python, since the script's first line is wrong once the checkout has moved."""
    stamp = _ENVIRONMENT / "installed"
    if not stamp.exists():
        print(f"Installing codex-lb {VERSION} into {_ENVIRONMENT.relative_to(ROOT)}", file=sys.stderr)
        for step in (
            [sys.executable, "-m", "venv", "--clear", str(_ENVIRONMENT)],
            [str(_ENVIRONMENT / "bin" / "python"), "-m", "pip", "install", f"codex-lb=={VERSION}"],
        ):
            done = subprocess.run(step, capture_output=True, encoding="utf-8", errors="replace")
            if done.returncode:
                hint = "It needs Python 3.13. To go without it, name the other targets with -t."
                raise BenchError(f"{done.stderr[-1000:]}\nCould not install codex-lb. {hint}")
        stamp.touch()
    return [_ENVIRONMENT / "bin" / "python", _ENVIRONMENT / "bin" / "codex-lb"]
