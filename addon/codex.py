"""The script for `mitmdump -s`."""

from mitmcodex.mitm.script import addons

__all__ = ["addons"]
