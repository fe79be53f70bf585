"""Keeps two processes from writing their results into one folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from optzero.core.errors import ConfigError, warn


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and holds it. The system lets go of it if the process is killed."""
    lock = FileLock(folder / ".lock", timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ConfigError(
            f"Another run is writing to {folder}. Wait for it to end, or use another folder."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"{folder} cannot be written: {error.strerror}. Use another folder."
        ) from error
    except NotImplementedError:
        warn(f"The file system of {folder} has no locks, so a second run there is not refused.")
    try:
        yield
    finally:
        lock.release()
