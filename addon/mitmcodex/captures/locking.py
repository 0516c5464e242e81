"""Keep two writers out of one file. A lock ends when its file is closed or its process dies, and stops no reader."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _LOCK_VIOLATION = 33
    _FAR_BEYOND_THE_END = (0, 1 << 30)  # the low and high half of an offset: nobody else may read a locked byte
    _lock_file = ctypes.WinDLL("kernel32", use_last_error=True).LockFile
    _lock_file.argtypes = [wintypes.HANDLE, *[wintypes.DWORD] * 4]
else:
    import fcntl


def try_lock(descriptor: int) -> bool:
    """Lock an open file, and return False if another holds its lock. On a disk without locks, nobody does."""
    if sys.platform == "win32":
        is_locked = _lock_file(msvcrt.get_osfhandle(descriptor), *_FAR_BEYOND_THE_END, 1, 0)
        return bool(is_locked) or ctypes.get_last_error() != _LOCK_VIOLATION
    else:  # noqa: RET505 - mypy leaves out only a branch of this form
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True
