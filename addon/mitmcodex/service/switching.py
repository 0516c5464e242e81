"""Turn the service on and off, so that Codex never points at nothing."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import Timeout
from msgspec.structs import replace

from mitmcodex.channel.events import Ready
from mitmcodex.launch.home import codex_home
from mitmcodex.service import ServiceError, config_lines, control, files, locks, managers, ports, settings, stopping
from mitmcodex.service.control import Report
from mitmcodex.service.proxy import PATIENCE, ServiceProxy
from mitmcodex.service.settings import KEYS, Settings
from mitmcodex.service.stopping import Tell

_KEEPER_PATIENCE = 30
_WRITTEN_BY_ONE = {"codex_record": "codex_record", "save_stream_file": "save_stream_file", "hardump": "hardump="}
"""The options whose files two proxies cannot share, each with the `--set` value that unsets it."""
_POLL = 0.1


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Wait for any other `on` or `off`, and name the cause if a file cannot be written. Raises `ServiceError`."""
    try:
        files.make_folders()
        with locks.switching(300):
            yield
    except Timeout:
        raise ServiceError("Another `mitmcodex on` or `off` has not ended. End it, and try again.") from None
    except OSError as error:
        raise ServiceError(f"Cannot use {error.filename or files.folder()}: {error.strerror}.") from None


def turn_on(old: Settings | None, new: Settings, tell: Tell, *, restarts: bool) -> tuple[Settings, Report]:
    """Run the service with `new`, and then point Codex at it. After a failure, all is as it was."""
    if _pointed(new, old) != config_lines.read(new.config):
        config_lines.check_writable(new.config)
    running = control.ask("status") if old else None
    if old and running and running.activity:
        if new == old and not restarts:
            managers.named(new.manager).install(new)
            _point(new, old)
            return new, running
        _try_out(new, old)
    try:
        stopping.stop(tell)
        if old and old.manager != new.manager:
            managers.named(old.manager).uninstall()
        new = _on_free_ports(new)
        report = _start(new)
        _point(new, old)
    except BaseException:
        _undo(old, new, tell)
        raise
    return new, report


def turn_off(tell: Tell) -> Path | None:
    """Give Codex its config back, and then stop the service. Return that config, or None if nothing was on."""
    try:
        old, is_unreadable = settings.load(), False
    except ServiceError:
        old, is_unreadable = None, True
    config = old.config if old else codex_home() / "config.toml"
    was_on = _take_out(config, old) or old or is_unreadable or locks.is_keeper_alive() or stopping.keepers()
    if was_on:
        stopping.stop(tell)
        managers.named(old.manager if old else managers.detect()).uninstall()
        settings.path().unlink(missing_ok=True)
    return config if was_on else None


def _pointed(new: Settings, old: Settings | None) -> str:
    """Return Codex's config as it is now, with the lines for `new`."""
    text = config_lines.read(new.config)
    values = config_lines.parsed(text) or {}
    if (
        {key: values.get(key) for key in KEYS}
        == config_lines.ours(text, old.port if old else None)
        == settings.urls(new.port)
    ):
        return text
    return config_lines.added(config_lines.removed(text, old), new.port)


def _point(new: Settings, old: Settings | None) -> None:
    if (text := _pointed(new, old)) != config_lines.read(new.config):
        config_lines.write(new.config, text)


def _take_out(config: Path, old: Settings | None) -> bool:
    """Take our lines out of Codex's config, and return whether it had any."""
    text = config_lines.read(config)
    restored = config_lines.removed(text, old)
    values = config_lines.parsed(restored) or {}
    for key, url in settings.urls(old.port).items() if old else ():
        if old and values.get(key) == url != old.replaced.get(key):
            raise ServiceError(f"{config} sets {key} to the proxy in a line that you wrote. Remove that line first.")
    if restored == text:
        return False
    config_lines.write(config, restored)
    if old and old.made_config and not restored:
        config.resolve().unlink()
    return True


def _try_out(new: Settings, old: Settings) -> None:
    """Start and stop a proxy with the new options beside the running one, which a bad option must not disturb."""
    in_use = [name for name in _WRITTEN_BY_ONE if new.option(name) in (None, old.option(name))]
    options = [spec for spec in new.options if spec.partition("=")[0] not in in_use]
    options += [_WRITTEN_BY_ONE[name] for name in in_use]
    trial = ServiceProxy(replace(new, port=ports.choose(), options=options))
    try:
        ready = trial.channel.wait_for(Ready, trial.process, PATIENCE)
    finally:
        trial.stop()
    if not ready:
        raise ServiceError(f"The proxy does not start with these options, so it runs on as it was.{trial.last_words()}")
    _refuse_unasked_token(new, ready.needs_token)


def _on_free_ports(wanted: Settings) -> Settings:
    if ports.come_free(wanted.port):
        return wanted
    if wanted.option("listen_port"):
        raise ServiceError(f"Port {wanted.port} or the next is taken, and both are needed. Give another listen_port.")
    return replace(wanted, port=ports.choose())


def _start(wanted: Settings) -> Report:
    """Store the settings, have the keeper started, and wait until the proxy answers on both ports."""
    settings.save(wanted)
    manager = managers.named(wanted.manager)
    manager.install(wanted)
    manager.start(wanted)
    started = time.monotonic()
    while not ((report := control.ask("status")) and report.activity):
        waited = time.monotonic() - started
        if report and report.failure:
            raise ServiceError(report.failure)
        if waited > _KEEPER_PATIENCE + (PATIENCE if report else 0):
            advice = "" if wanted.manager == "none" else f" To do without {wanted.manager}, give --manager none."
            raise ServiceError(f"The proxy did not come up in {waited:.0f} s. See {files.log_path()}.{advice}")
        time.sleep(_POLL)
    _refuse_unasked_token(wanted, report.needs_token)
    _knock(wanted)
    return report


def _knock(wanted: Settings) -> None:
    from yarl import URL  # `off` does without these

    from mitmcodex.launch import knocking

    for url in (URL(wanted.url), URL(wanted.url).with_port(wanted.port + 1)):
        try:
            status, message = knocking.knock(url, timeout=PATIENCE)  # it is ready, so at worst the machine is slow
        except knocking.FAILURES as error:
            raise ServiceError(
                f"The proxy does not answer at {url.origin()}: {error}. See {files.log_path()}."
            ) from None
        if not message:
            raise ServiceError(f"{url.origin()} answers {status}, so Codex would not be served. Check config.yaml.")


def _refuse_unasked_token(wanted: Settings, needs_token: bool) -> None:
    if needs_token and not wanted.option("codex_client_token"):
        raise ServiceError(
            "config.yaml sets codex_client_token, so Codex would be refused unless that is its API key. "
            "Add `--set codex_client_token` with no value to do without it, or with the token if Codex has it."
        )


def _undo(old: Settings | None, new: Settings, tell: Tell) -> None:
    """Bring the old service back. If there was none, or it does not start either, Codex does without a proxy."""
    stopping.stop(tell)
    managers.named(new.manager).uninstall()
    if old is None:
        _take_out(new.config, new)
        settings.path().unlink(missing_ok=True)
        return
    try:
        again = _on_free_ports(old)
        _start(again)
        _point(again, old)
    except (ServiceError, OSError):
        stopping.stop(tell)
        managers.named(old.manager).uninstall()
        settings.save(old)  # so that a plain `mitmcodex on` has the options
        if _take_out(old.config, old):
            tell("The earlier proxy does not start either, so Codex now works without one.")
    else:
        tell("The proxy runs with its earlier options.")
