"""Turn the options and the config file into a chain."""

import importlib
import inspect
import sys
import types
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from mitmcodex.plugins import settings
from mitmcodex.plugins.api import Plugin, PluginError
from mitmcodex.plugins.builtin import bounds
from mitmcodex.plugins.chain import Chain
from mitmcodex.plugins.isolation import describe
from mitmcodex.plugins.settings import PluginConfigError, Table, suggestion
from mitmcodex.plugins.slot import Slot

BUILT_IN = (
    "inference-parser",
    "tool-prune",
    "leak-guard",
    "context-trim",
    "intent-judge",
    "opa",
    "cpex",
    "budget",
    "otel",
)
_COMMON = ("mode", "timeout", "needs_history")
"""The settings that every plugin has, which go to its `Slot`."""


def load_chain(
    names: Sequence[str],
    config_file: Path | None = None,
    opa_url: str | None = None,
    *,
    budget: Sequence[str] = (),
    replaying: bool = False,
    pool_secrets: Callable[[], Collection[str]] = tuple,
) -> Chain:
    """The plugins in `names`, then the others that have a table in the file, then `opa` if it has a URL.

    `budget` holds bounds as a user types them. They turn that plugin on, and win over the same ones in its table.
    Only leak-guard and its subclasses get `pool_secrets`. Raises `PluginConfigError`. Close the chain with `aclose`.
    """
    tables = settings.read_tables(config_file) if config_file else {}
    folder = config_file.parent if config_file else Path()
    if opa_url is not None:
        tables.setdefault("opa", {})["url"] = opa_url
    if config_file and not (tables or names):  # as after a failed save, which must not switch a policy off
        raise PluginConfigError(
            f"{config_file} names no plugin. Add a table such as [leak-guard], or leave the file out."
        )
    if budget:
        tables.setdefault("budget", {}).update(_typed_bounds(budget), mode="enforce")
    slots = []
    for name, kind in _choose(names, tables, folder).items():
        common, own = _read(name, kind, tables.get(name, {}), folder)
        if common["mode"] == "off" or (replaying and not kind.runs_in_replay):
            continue
        slots.append(_build(name, kind, common, own))
        if (guard := sys.modules.get(_module_of("leak-guard"))) and issubclass(kind, guard.LeakGuard):
            vars(slots[-1].plugin)["pool_secrets"] = pool_secrets
    return Chain(tuple(slots))


def _typed_bounds(texts: Sequence[str]) -> Table:
    try:
        return dict(map(bounds.typed, texts))
    except PluginError as error:
        raise PluginConfigError(f"codex_budget: {error}") from None


def _choose(names: Sequence[str], tables: dict[str, Table], folder: Path) -> dict[str, type[Plugin]]:
    sources = {name: table.pop("use") for name, table in tables.items() if "use" in table}
    defined = {name: _find(str(source), folder) for name, source in sources.items()}
    chosen: dict[str, type[Plugin]] = {}
    for listed in names:
        kind = defined.get(listed) or _find(listed, Path(), also=defined)
        name = listed if listed in defined else kind.name
        if name in chosen:
            raise PluginConfigError(f"two plugins are named {name}. List it once, or give one another name.")
        chosen[name] = kind
    for name in [name for name in tables if name not in chosen]:
        if name not in defined and name not in BUILT_IN:
            hint = suggestion(name, dict.fromkeys([*chosen, *BUILT_IN]))
            raise PluginConfigError(f'the table [{name}] names no plugin. {hint} For your own, add use = "FILE.py".')
        chosen[name] = defined.get(name) or _find(name, folder)
    return chosen


def _find(reference: str, folder: Path, also: Collection[str] = ()) -> type[Plugin]:
    names_no_class = reference.lower().endswith(".py") or ":" not in reference
    source, _, wanted = (reference, "", "") if names_no_class else reference.rpartition(":")
    if source.lower().endswith(".py"):
        module = _run_file(folder / Path(source).expanduser())
    elif wanted:
        module = _import(source)
    elif reference in BUILT_IN:
        module = _import(_module_of(reference))
    else:
        hint = suggestion(reference, [*also, *BUILT_IN])
        raise PluginConfigError(f"there is no plugin {reference}. {hint} Your own is FILE.py or module:Class.")
    found = {
        name: kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and issubclass(kind, Plugin) and kind is not Plugin
        if wanted or kind.__module__ == module.__name__
    }
    if not found:
        raise PluginConfigError(f"{source} has no plugin. Define a subclass of mitmcodex.plugins.Plugin.")
    if wanted and wanted not in found:
        raise PluginConfigError(f"{source} has no plugin class {wanted}. {suggestion(wanted, found)}")
    if not wanted and len(found) > 1:
        raise PluginConfigError(f"{source} has {len(found)} plugins. Name one, as in {source}:{next(iter(found))}.")
    return found[wanted or next(iter(found))]


def _module_of(built_in: str) -> str:
    return f"mitmcodex.plugins.builtin.{built_in.replace('-', '_')}"


def _import(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise PluginConfigError(
            f"cannot import {name}: {describe(error)}. Is it installed, or on PYTHONPATH?"
        ) from None


def _run_file(path: Path) -> types.ModuleType:
    source = settings.read_text(path)
    module = types.ModuleType(f"mitmcodex_plugin_{path.stem}_{abs(hash(path.resolve())):x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and type hints look their module up here
    try:
        exec(compile(source, str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise PluginConfigError(f"cannot load {path}: {describe(error)}.") from None
    return module


def _read(name: str, kind: type[Plugin], table: Table, folder: Path) -> tuple[Table, Table]:
    shared = {key: parameter for key, parameter in settings.parameters(Slot).items() if key in _COMMON}
    try:
        wanted = settings.parameters(kind)
    except NameError as error:
        raise PluginConfigError(f"{name}: cannot read the types of its settings: {error}.") from None
    if taken := sorted(wanted.keys() & {*shared, "use"}):
        raise PluginConfigError(f"{name}: every plugin has the setting {taken[0]}. Give that parameter another name.")
    values = settings.convert(name, {key: getattr(kind, key) for key in shared} | table, shared | wanted, folder)
    common = {key: values.pop(key) for key in shared}
    for key, parameter in wanted.items():
        if key not in values and parameter.default is parameter.empty and common["mode"] != "off":
            raise PluginConfigError(f"{name} needs the setting {key}. Set it under [{name}] in codex_plugin_config.")
    return common, values


def _build(name: str, kind: type[Plugin], common: Table, own: Table) -> Slot:
    try:
        return Slot(kind(**own), name, **common)
    except PluginError as error:
        raise PluginConfigError(f"{name}: {error}") from None
    except (Exception, SystemExit) as error:
        raise PluginConfigError(f"{name} cannot start: {describe(error)}.") from None
