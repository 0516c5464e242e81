"""Read a budget's bounds as people type them: 2M, 500k, 2,000,000, $5, 40 turns."""

import math
import re

from mitmcodex.plugins import PluginError

_AMOUNT = re.compile(
    r"(?P<before>\$|us\$|usd)? ?(?P<number>(?:[1-9]\d{0,2}(?:[,_ ]\d{3})+|\d+)(?:\.\d+)?(?:e\d\d?)?|\.\d+)"
    r" ?(?P<scale>k|m|b|g|thousand|million|billion)? ?(?P<after>\$|usd|dollars?|tokens?|turns?)?",
    re.ASCII,
).fullmatch
_SCALES = {None: 1, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "g": 1e9, "billion": 1e9}
_EXAMPLES = {"turns": "100", "tokens": '2_000_000 or "2M"', "cost": '5 or "$5"'}
_FEWEST_BARE_TOKENS = 1000
"""A smaller number with no unit is what a shell leaves of `$50`, or dollars without their sign."""
_WAYS = "Give tokens as 2M or 500k, or dollars as '$5' or 5usd. A shell drops a $ that is not in single quotes."


def typed(text: str) -> tuple[str, float]:
    """Return the setting and the amount that one value of `--budget` stands for. Raises `PluginError`."""
    name, amount = _read(text)
    if not name and amount >= _FEWEST_BARE_TOKENS:
        name = "tokens"
    if not name or not _is_possible(name, amount):
        raise PluginError(f"{text[:40]!r} is no budget. {_WAYS}" if text.strip() else f"it is empty. {_WAYS}")
    return name, amount


def setting(name: str, value: float | str | None) -> float | None:
    """Return the amount of a bound in the config file. Raises `PluginError`."""
    if value is None:
        return None
    unit, amount = _read(value) if isinstance(value, str) else (name, value)
    if unit not in ("", name) or not _is_possible(name, amount):
        raise PluginError(f"{name} cannot be {value!r}. Give an amount above 0, such as {_EXAMPLES[name]}.")
    return amount


def _read(text: str) -> tuple[str, float]:
    """Return the setting that the text's unit names, if it has one, and its amount. What is unreadable gives NaN."""
    found = _AMOUNT(" ".join(text.lower().split()).strip("'\""))  # cmd.exe passes single quotes on
    if found is None or (found["before"] and (found["after"] or "").startswith("t")):
        return "", math.nan
    amount = round(float(re.sub(r"[,_ ]", "", found["number"])) * _SCALES[found["scale"]], 6)
    unit = (found["before"] or found["after"] or "").removesuffix("s")
    return {"": "", "token": "tokens", "turn": "turns"}.get(unit, "cost"), amount


def _is_possible(name: str, amount: float) -> bool:
    return 0 < amount < math.inf and (name == "cost" or amount == int(amount))
