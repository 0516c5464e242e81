"""All the checks that `doctor` makes without --live."""

from pathlib import Path

from mitmcodex.doctor import Note, config, daemon, logins, logs, proxy, service
from mitmcodex.launch.route import BadConfig, CodexRoute, without_secrets
from mitmcodex.service import config_lines


def run(codex_home: Path) -> tuple[list[tuple[str, Note]], list[logs.Count]]:
    """Return each note with its area, and the counts from Codex's log."""
    notes = _check_route(route := CodexRoute(codex_home))
    notes["service"] = list(service.check(codex_home))
    notes["accounts"] = list(logins.check(codex_home / "auth.json"))
    notes["log"], counts = logs.check(config.log_database(route))
    return [(area, note) for area, found in notes.items() for note in found], counts


def _check_route(route: CodexRoute) -> dict[str, list[Note]]:
    try:
        found = [*config.check(route), *config.check_both_urls(route, logins.has_pool())]
    except BadConfig as error:  # then it is not known where the proxy is
        return {"config": [Note("problem", str(error))]}
    base, forward = route.base_url and without_secrets(route.base_url), config.forward_proxy(route.variables)
    is_service = str(base) in config_lines.ours(config_lines.read(route.files[-1].path)).values()
    return {
        "config": found,
        "proxy": list(proxy.check(base, forward, "mitmcodex on" if is_service else "mitmcodex serve")),
        "CA": list(proxy.check_ca(base, forward, route.variables)),
        "daemon": list(daemon.check(route, base)),
    }
