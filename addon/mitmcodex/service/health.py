"""Whether the service is on, and if not, what mends it. `status --line` runs this, so it imports little."""

from pathlib import Path

import msgspec

from mitmcodex.channel import HOST
from mitmcodex.channel.events import Conversation
from mitmcodex.launch.home import codex_home
from mitmcodex.service import ServiceError, config_lines, control, notices, settings
from mitmcodex.service.control import Report
from mitmcodex.service.settings import Settings

ON, OFF, DOCTOR = "mitmcodex on", "mitmcodex off", "mitmcodex doctor"


class Health(msgspec.Struct, frozen=True):
    state: str
    """`on`, `off`, `starting`, `stopping`, `down`, or `bypassed` if the proxy runs and Codex goes elsewhere."""
    problem: str = ""
    mend: str = ""
    """The one command that mends it."""
    settings: Settings | None = None
    report: Report | None = None

    @property
    def conversations(self) -> list[Conversation]:
        return self.report.activity.conversations if self.report and self.report.activity else []

    @property
    def told(self) -> list[notices.Told]:
        return self.report.told if self.report and self.report.state == "ready" else notices.load()


def look(home: Path | None = None) -> Health:
    """Ask the keeper, and read Codex's config. `home` is Codex's folder, for when there are no settings."""
    try:
        if known := settings.load():
            return _of_service(known)
        if found := config_lines.ours(config_lines.read(config := (home or codex_home()) / "config.toml")):
            cause = f"{config} points Codex at {next(iter(found.values()))}, but {settings.path()} is missing."
            return Health("down", cause, OFF)
    except ServiceError as error:
        return Health("down", error.message, OFF)
    return Health("off", mend=ON)


def look_closely(home: Path | None = None) -> Health:
    """Also find what else in Codex's config takes it around the proxy."""
    from mitmcodex.launch.route import BadConfig, CodexRoute

    health = look(home)
    if health.state != "on" or not health.settings:
        return health
    route, cause, mend = CodexRoute(Path(health.settings.codex_home)), "", ON
    try:
        if route.provider != "openai":
            cause, mend = f"Codex's model_provider is {route.provider!r}. Take that out, or turn mitmcodex off.", OFF
        elif str(route.base_url) != health.settings.url:
            cause = f"The openai_base_url in {health.settings.config} is not the one that counts."
        elif route.variables.would_proxy_loopback(HOST):
            other = route.variables.proxy_variable("http") or "the system's proxy"
            cause = f"Codex hands its login to {other} in the clear. Add {HOST} to NO_PROXY in {route.env_file}."
    except BadConfig as error:
        cause, mend = error.message, DOCTOR
    if cause:
        return Health("bypassed", cause, mend, health.settings, health.report)
    for name, value in route.variables.all.items():
        if name in route.loaded and health.settings.environment.get(name) != value:
            problem = f"{name} in {route.env_file} has changed, and the proxy still goes out as before."
            return msgspec.structs.replace(health, problem=problem, mend=ON)
    return health


def _of_service(known: Settings) -> Health:
    report = control.ask("status")
    lost = "" if Path(known.python).exists() else f"The service's Python, {known.python}, has gone."
    if report and report.state in ("starting", "stopping"):
        return Health(report.state, f"The proxy is {report.state}.", ON, known, report)
    if not (report and report.activity):
        cause = (report.failure or "The proxy does not answer.") if report else "The proxy is not running."
        return Health("down", lost or cause, ON, known, report)
    found = config_lines.ours(config_lines.read(known.config), known.port)
    if missing := [key for key, url in settings.urls(known.port).items() if found.get(key) != url]:
        cause = f"The proxy runs, but {known.config} does not point {' or '.join(missing)} at it."
        return Health("bypassed", cause, ON, known, report)
    return Health("on", lost and f"{lost} The proxy will not start again.", lost and ON, known, report)
