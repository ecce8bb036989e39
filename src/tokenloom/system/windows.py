"""The calls of Windows that Python does not wrap. Only the other modules of `system` import this one."""

import contextlib
import ctypes
import errno
import os
import struct
import sys
import time
from collections.abc import Iterator
from ctypes import wintypes
from pathlib import Path
from typing import Any, BinaryIO

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
_KERNEL.CreateFileW.restype = _KERNEL.CreateJobObjectW.restype = wintypes.HANDLE
_THIS_PROCESS, _NO_HANDLE = wintypes.HANDLE(-1), wintypes.HANDLE(-1).value

_READ, _WRITE, _DELETE, _SHARE_ALL = 0x80000000, 0x40000000, 0x10000, 7
_OPEN_EXISTING, _OPEN_ALWAYS, _DELETE_ON_CLOSE = 3, 4, 0x04000000
_LOCK_AT_ONCE, _LOCK_EXCLUSIVE = 1, 2
_SHARING_VIOLATION, _LOCK_VIOLATION = 32, 33
_TRIES, _PAUSE_SECONDS = 20, 0.05  # a virus scanner or an indexer holds each new file for a moment
_LOCKED_BYTE = 2**62  # far past any data, since others can neither read nor write a locked byte
_SECONDS_BEFORE_1970 = 11_644_473_600
_MEM_RESET = 0x80000
_JOB_LIMITS = 9  # JobObjectExtendedLimitInformation
_LIMIT_TIME, _LIMIT_MEMORY, _NO_CRASH_DIALOG = 0x2, 0x100, 0x400


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _handle(file: BinaryIO) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))


def _create(path: str, access: int, creation: int, flags: int = 0) -> int:
    handle: int = _KERNEL.CreateFileW(path, wintypes.DWORD(access), _SHARE_ALL, None, creation, flags, None)
    if handle == _NO_HANDLE:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = path
        raise error
    return handle


def open_shared(path: str, flags: int) -> int:
    """An opener for reading or appending, which lets the file be renamed or deleted meanwhile."""
    access = _READ | (_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0)
    handle = _create(path, access, _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING)
    return msvcrt.open_osfhandle(handle, flags & (os.O_APPEND | os.O_NOINHERIT))


def delete_when_closed(path: str) -> None:
    """Deletes a file once its last user has closed it. Unlike `os.unlink`, this takes one that is mapped."""
    _KERNEL.CloseHandle(wintypes.HANDLE(_create(path, _DELETE, _OPEN_EXISTING, _DELETE_ON_CLOSE)))


def _make_way(path: Path, successor: Path | None, aside: Path) -> None:
    if successor:
        try:
            os.replace(successor, path)
            return
        except PermissionError:
            if not (path.is_file() and os.access(path, os.W_OK)):
                raise
    elif path.is_dir() or not os.access(path, os.W_OK):
        path.unlink()  # to fail as it must
        return
    path.rename(aside)
    try:
        if successor:
            successor.rename(path)
    except BaseException:
        aside.rename(path)
        raise
    with contextlib.suppress(OSError):
        delete_when_closed(str(aside))


def make_way(path: Path, successor: Path | None, aside: Path) -> None:
    """Deletes a file, or puts another in its place.

    Windows neither replaces an open file nor frees its name, but lets it be renamed `aside` if its users share it.
    """
    for tries_left in reversed(range(_TRIES)):
        try:
            return _make_way(path, successor, aside)
        except PermissionError as error:
            if tries_left:
                time.sleep(_PAUSE_SECONDS)
            elif error.winerror == _SHARING_VIOLATION:
                raise PermissionError(errno.EACCES, "Another program has it open. Close it there", str(path)) from None
            else:
                raise


def set_written(file: BinaryIO, seconds: int) -> None:
    """Sets when a file was written. Set through another handle, closing this one would change it again."""
    ticks = ctypes.c_uint64((seconds + _SECONDS_BEFORE_1970) * 10**7)
    _checked(_KERNEL.SetFileTime(_handle(file), None, None, ctypes.byref(ticks)))


def _locked_range() -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(struct.pack("PPQP", 0, 0, _LOCKED_BYTE, 0))  # an OVERLAPPED


def lock(file: BinaryIO, exclusive: bool) -> bool:
    """Takes a file's lock if it is free."""
    done = _KERNEL.LockFileEx(_handle(file), _LOCK_AT_ONCE | _LOCK_EXCLUSIVE * exclusive, 0, 1, 0, _locked_range())
    return bool(done if ctypes.get_last_error() == _LOCK_VIOLATION else _checked(done))


def unlock(file: BinaryIO) -> None:
    _checked(_KERNEL.UnlockFileEx(_handle(file), 0, 1, 0, _locked_range()))


def is_console(file: BinaryIO) -> bool:
    return bool(_KERNEL.GetConsoleMode(_handle(file), ctypes.byref(wintypes.DWORD())))


def pipe_is_empty(file: BinaryIO) -> bool:
    """Whether this is a pipe that is still open, and has nothing to read yet."""
    waiting = wintypes.DWORD()
    return bool(_KERNEL.PeekNamedPipe(_handle(file), None, 0, None, ctypes.byref(waiting), None)) and not waiting.value


def discard(address: int, size: int) -> None:
    """Frees whole pages without writing them to the page file."""
    pages = ctypes.c_void_p(address), ctypes.c_size_t(size)
    _KERNEL.VirtualAlloc(*pages, _MEM_RESET, 1)
    _KERNEL.VirtualUnlock(*pages)  # for pages that are not locked, this only takes them out of the working set


def memory_status() -> tuple[int, int, int]:
    """Returns the bytes of memory, of those that are available, and of those that can still be committed."""
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its size
    _checked(_KERNEL.GlobalMemoryStatusEx(status))
    return status[1], status[2], status[4]


def cpus() -> Iterator[tuple[tuple[int, int], int]]:
    """Yields the core and the efficiency class of each CPU that this process may use. Higher classes are faster."""
    size, allowed, every = wintypes.ULONG(), ctypes.c_size_t(), ctypes.c_size_t()
    _KERNEL.GetSystemCpuSetInformation(None, 0, ctypes.byref(size), _THIS_PROCESS, 0)
    records, at = ctypes.create_string_buffer(size.value), 0
    _checked(_KERNEL.GetSystemCpuSetInformation(records, size, ctypes.byref(size), _THIS_PROCESS, 0))
    _checked(_KERNEL.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(allowed), ctypes.byref(every)))
    while at < size.value:
        length, group, index, core, efficiency = struct.unpack_from("<I8xHBB2xB", records, at)
        if allowed.value == every.value or (not group and allowed.value >> index & 1):
            yield (group, core), efficiency
        at += length


def confine(seconds: int, size: int) -> None:
    """Puts this process in a job that limits its CPU time and its memory."""
    job = wintypes.HANDLE(_checked(_KERNEL.CreateJobObjectW(None, None)))
    limits = struct.pack("<q8xI92xQ24x", seconds * 10**7, _LIMIT_TIME | _LIMIT_MEMORY | _NO_CRASH_DIALOG, size)
    _checked(_KERNEL.SetInformationJobObject(job, _JOB_LIMITS, limits, len(limits)))
    _checked(_KERNEL.AssignProcessToJobObject(job, _THIS_PROCESS))
