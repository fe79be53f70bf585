"""Reads and writes the files of runs and searches, so that a kill never damages one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from optzero.core.errors import ConfigError

S = TypeVar("S", bound="Stored")


class Stored(BaseModel):
    """The contents of a JSON file."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(self.model_dump_json(indent=1).encode())

    @classmethod
    def read(cls: type[S], path: Path, what: str = "a file of optzero's") -> S:
        """Raises ConfigError, which says that the file is not `what`, if it holds anything else."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise ConfigError(
                f"{path} is not {what} ({error.errors()[0]['msg']}). "
                "Move it, or use another folder."
            ) from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save hides a failed write behind an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise ConfigError(
            f"{path} cannot be written: {cause.strerror}. What was saved before is intact. "
            "Make room, or use another folder."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
