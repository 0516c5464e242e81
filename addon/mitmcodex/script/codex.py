"""The script for `-s` in an installed copy."""

from mitmcodex.mitm.script import addons

__all__ = ["addons"]
