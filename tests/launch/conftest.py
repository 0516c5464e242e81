import os
import sys

import attrs
import pytest

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.store import Store, default_path
from mitmcodex.testing import Codex, find_codex
from mitmcodex.testing.codex import NOWHERE


@attrs.define(eq=False, repr=False)
class Wrapped(Codex):
    """Codex under `mitmcodex run`. Its own config.toml sends inference to a closed port."""

    arguments: list = attrs.field(factory=list, kw_only=True)

    def _binary(self):
        options = {**self.backend.options, "confdir": self.home.with_name("mitmproxy")}
        settings = [f"--set={name}={value}" for name, value in options.items()]
        words = [sys.executable, "-m", "mitmcodex.cli", "run", *settings, *self.arguments, "--", find_codex()]
        wrapper = self.home.with_name("wrapper")
        wrapper.write_text(f'#!/bin/sh\nexec {" ".join(f"'{word}'" for word in words)} "$@"\n', encoding="utf-8")
        wrapper.chmod(0o700)
        return str(wrapper)


@pytest.fixture
def wrap(backend, me, cleanup, real_codex):
    def start(*arguments, env=(), **options):
        ours = {name: os.environ[name] for name in ("MITMCODEX_HOME", "PYTHONPATH") if name in os.environ}
        codex = Wrapped(NOWHERE, backend, me, arguments=list(arguments), env={**ours, **dict(env)}, **options)
        return cleanup.enter_context(codex)

    return start


@pytest.fixture
def pooled(backend):
    account = backend.account("pooled", used_percent=37)
    with Store(default_path()) as store:
        store.add(Account("pooled", Login(account.auth_json())))
    return account
