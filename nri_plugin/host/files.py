"""The kernel's small files, without pathlib: it is slow for the start path, and interns every pod's name."""

import os
import stat

RUN_FOLDER = "run/nri-topology"  # under the host root; a boot clears it

_MAX_FILE_BYTES = 1 << 16
# Never wait on a file, nor follow one out of the root. Windows has neither the flags nor such files.
_CAREFULLY = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)


def is_folder(path: str) -> bool:
    """Unlike `Path.is_dir`, raise OSError if that cannot be seen."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return False


def read_file(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY | _CAREFULLY)
    try:
        return os.read(descriptor, _MAX_FILE_BYTES).decode().strip()
    finally:
        os.close(descriptor)


def write_file(path: str, value: str, *, create: bool = False) -> None:
    """An OSError has a `filename` if the file would not open, and none if the kernel refused the value."""
    descriptor = os.open(path, os.O_WRONLY | (os.O_CREAT if create else 0) | _CAREFULLY, 0o644)
    try:
        written = os.write(descriptor, f"{value}\n".encode())
        if os.fstat(descriptor).st_size > written:
            os.ftruncate(descriptor, written)
    finally:
        os.close(descriptor)
