"""Helpers for tests. Fixtures are in conftest.py."""

import ipaddress
import os
import shutil
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from mitmproxy import certs, io

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"
SCRIPT = ROOT / "addon" / "codex.py"


def need(name, found):
    """Skip by name on a user's machine, and fail in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return found


def program(name):
    return need(name, shutil.which(name) or shutil.which(name, path=ROOT / ".tools" / "bin"))


def mitmcodex(*arguments, stdin=None, env=None, timeout=120):
    """Run the command as a process."""
    done = subprocess.run(
        [sys.executable, "-m", "mitmcodex.cli", *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin or b"",
        capture_output=True,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert "Traceback" not in done.stderr, done.stderr
    return done


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def flows_in(path, kind=None):
    return [f for f in io.read_flows_from_paths([path]) if kind in (None, f.metadata.get("codex", {}).get("kind"))]


def write_addon(folder, source, name="helper.py"):
    """The arguments that load a second addon."""
    (folder / name).write_text(source, encoding="utf-8")
    return "-s", folder / name


def announcer(folder):
    """The arguments for an addon that prints "pool is next" as a turn gets that far, and "exiting" on the way out."""
    source = (
        "def request(flow):\n    if flow.request.method == 'POST': print('pool is next')\ndef done(): print('exiting')"
    )
    return write_addon(folder, source, "announcer.py")


def server_tls(folder):
    """A TLS context for a server on 127.0.0.1, and the file of the CA that signed it."""
    store = certs.CertStore.from_store(folder / "ca", "company", 2048)
    names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("127.0.0.1")]  # Wine reads only the second
    entry = store.get_cert("127.0.0.1", names)
    key = entry.privatekey.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / "server.pem").write_bytes(key + entry.cert.to_pem() + store.default_ca.to_pem())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "server.pem")
    return context, folder / "ca" / "company-ca-cert.pem"
