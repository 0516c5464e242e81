"""Work out the settings for `mitmcodex on`, and refuse a set-up in which Codex would not reach the proxy."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
from msgspec.structs import replace

from mitmcodex.accounts.home import state_folder
from mitmcodex.channel import HOST
from mitmcodex.launch import daemon, set_options
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.home import codex_home
from mitmcodex.launch.route import CodexRoute
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.service import ServiceError, config_lines, environment, inheriting, managers, ports
from mitmcodex.service.settings import KEYS, ManagerName, Settings


def plan(
    old: Settings | None,
    specs: Sequence[str],
    variables: Sequence[str],
    manager: ManagerName | None,
    unset: Sequence[str] = (),
) -> Settings:
    """Return the settings to run with. Old options and variables stay unless named. Raises `ClickException`."""
    home = codex_home().absolute()
    if old and Path(old.codex_home).resolve() != home.resolve():
        raise ServiceError(
            f"mitmcodex is on for the Codex in {old.codex_home}, and CODEX_HOME is now {home}. "
            "Run `mitmcodex off` first, or set another MITMCODEX_HOME for this one."
        )
    config = home / "config.toml"
    if not CodexRoute(home).files[-1].is_utf8:
        raise ServiceError(f"{config} is UTF-16 or UTF-32, so Codex will not start. Save it as UTF-8.")
    users_own = config_lines.parsed(config_lines.removed(config_lines.read(config), old))
    if users_own is None:
        cause = "End each line in LF or CRLF, and check any line that starts with `# mitmcodex off restores`."
        raise ServiceError(f"{config} is not valid TOML. {cause}")
    route = CodexRoute(home, user_files=(), overrides=users_own)
    _refuse_bypass(route, config)
    new = Settings(
        port=old.port if old else ports.choose(),
        python=sys.executable,
        manager=_manager(manager or (old.manager if old else None)),
        codex_home=str(home),
        options=_options(old, specs, unset),
        replaced={key: users_own[key] for key in KEYS if isinstance(users_own.get(key), str)},
        made_config=old.made_config if old else not config.exists(),
    )
    carried = {
        **(old.environment if old else {}),
        **environment.carried(variables, new.option("codex_plugin_config")),
        **{name: value for name, value in route.variables.all.items() if name in route.loaded},
    }
    carried = {name: value for name, value in carried.items() if name not in unset}
    carried |= {"CODEX_HOME": str(home), "MITMCODEX_HOME": str(state_folder())}
    gateway, side_gateway = _gateways(route, new, old)
    return replace(new, port=_port(new), environment=carried, gateway=gateway, side_gateway=side_gateway)


def bypassing_profiles(home: Path) -> Iterator[str]:
    """Yield the names of the profiles under which Codex goes elsewhere."""
    profiles = dict(as_object(CodexRoute(home).setting("profiles")))
    for path in sorted(home.glob("*.config.toml")):
        profiles[path.name.removesuffix(".config.toml")] = config_lines.parsed(config_lines.read(path))
    for name, values in profiles.items():
        if KEYS[0] in as_object(values) or as_object(values).get("model_provider", "openai") != "openai":
            yield name


def _options(old: Settings | None, specs: Sequence[str], unset: Sequence[str]) -> list[str]:
    """Put the new `--set` values over the old ones. An option that is given again keeps its place."""
    known = [*old.option_names, *old.environment] if old else []
    if any("=" in name for name in unset):
        raise ServiceError("--unset takes a name, with no value.")
    if unknown := [name for name in unset if name not in known]:
        raise ServiceError(
            f"The service has no option or variable {unknown[0]} to unset. `status --json` lists its options."
        )
    newer, merged = set_options.by_name(environment.lasting(specs)), {}
    for name, earlier in set_options.by_name(old.options if old else ()).items():
        if name in newer or not (name in unset or inheriting.is_overruled(name, newer)):
            merged[name] = earlier
    return [spec for group in (merged | newer).values() for spec in group]


def _refuse_bypass(route: CodexRoute, config: Path) -> None:
    if KEYS[0] in route.managed.settings:
        raise ServiceError(
            f"{route.managed.path} sets {KEYS[0]}, which wins over {config}. Ask its owner to remove it."
        )
    profile = as_text(route.setting("profile"))
    if (provider := as_text(route.setting("profiles", profile, "model_provider")) or route.provider) != "openai":
        raise ServiceError(
            f"Codex's model_provider is {provider!r}, which would go around the proxy. Take it out of {config}, "
            f"and give its base_url as {KEYS[0]} there. Or point that provider at `mitmcodex serve`."
        )
    effect = "so Codex would hand its login to that proxy in the clear"
    if route.system.proxies and attrs.evolve(route, environment={}).variables.would_proxy_loopback(HOST):
        reason = "The editor extension and the desktop app do not have your shell's variables."
        raise ServiceError(f"A system proxy is set, {effect}. Add {HOST} to NO_PROXY in {route.env_file}. {reason}")
    if route.variables.would_proxy_loopback(HOST):
        place = route.env_file if "NO_PROXY" in map(str.upper, route.loaded) else f"your shell, or in {route.env_file}"
        cause = f"{route.variables.proxy_variable('http') or 'A system proxy'} is set"
        raise ServiceError(f"{cause}, {effect}. Add {HOST} to NO_PROXY in {place}.")
    kept = daemon.environment(route.home)
    if kept and attrs.evolve(route, environment=kept).variables.would_proxy_loopback(HOST):
        raise ServiceError(f"Codex's daemon has kept a proxy variable from its start, {effect}. {daemon.STOP}.")


def _gateways(route: CodexRoute, new: Settings, old: Settings | None) -> tuple[str | None, str | None]:
    """Tell a gateway from mitmcodex itself. It is done once, since at a later start the gateway may not be up yet."""
    found = BaseUrls.of(route, is_codex=True)
    known = (old.gateway, old.side_gateway) if old else ()
    own = (f"http://{HOST}:{new.port}/", f"http://{HOST}:{new.port + 1}/")

    def gateway(url: str | None) -> str | None:
        return url if url and (url in known or (not url.startswith(own) and found.is_gateway(url))) else None

    return gateway(found.codex), gateway(found.side)


def _manager(chosen: ManagerName | None) -> ManagerName:
    if chosen and not managers.named(chosen).is_available():
        advice = "Run this in a session of your own login, or give --manager none."
        raise ServiceError(f"The service manager {chosen} does not answer here. {advice}")
    return chosen or managers.detect()


def _port(settings: Settings) -> int:
    if not (chosen := settings.option("listen_port")):
        return settings.port
    if chosen.isdecimal() and 0 < int(chosen) < 65535:
        return int(chosen)
    raise ServiceError(f"listen_port is {chosen!r}. Give a port from 1 to 65534, or leave it out.")
