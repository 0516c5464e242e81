import ctypes
import sys


def is_wine():
    return sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")
