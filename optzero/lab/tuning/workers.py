"""Starts the runs of a search, in processes on this machine or through a Hydra launcher."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue

from hydra.plugins.launcher import Launcher

from hydra_plugins.optzero_sweeper.job import ORDER, kill_group
from optzero.core.errors import ConfigError

OUTPUT = "output.txt"

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Workers:
    """Keeps up to `size` runs going, and tells when each ends. A subclass starts them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.places: dict[int, int] = {}
        """For each run that is going, by its number, which of the `size` places it has."""
        self._ended: SimpleQueue[tuple[int, str]] = SimpleQueue()

    def start(self, number: int, overrides: list[str], folder: Path) -> None:
        self.places[number] = min(set(range(self.size)) - set(self.places.values()))
        wait = self._begin(number, overrides, folder)
        threading.Thread(target=lambda: self._ended.put((number, wait())), daemon=True).start()

    def next_ended(self) -> tuple[int, str]:
        """Waits for a run to end. Gives its number, and what to say if it has left no result."""
        number, ending = self._ended.get()
        del self.places[number]
        return number, ending

    def close(self) -> None:
        """Ends the runs that are still going, where that is in its power."""

    def _begin(self, number: int, overrides: list[str], folder: Path) -> Callable[[], str]:
        """Starts a run. The function that it returns waits for its end, and describes that."""
        raise NotImplementedError


class Processes(Workers):
    """Gives each run a process of its own, started by the `command` that started the search."""

    def __init__(self, size: int, command: Sequence[str], devices: Sequence[int]) -> None:
        if len(devices) % size:
            raise ConfigError(
                f"hydra.sweeper.devices: {len(devices)} cannot be shared evenly among {size} runs "
                "at a time. Change n_jobs, or name a device twice to have two runs share it."
            )
        super().__init__(size)
        self._command, self._devices = command, _physical(devices)
        self._running: dict[int, subprocess.Popen[bytes]] = {}

    def close(self) -> None:
        for process in list(self._running.values()):
            kill_group(process.pid)
            process.wait()

    def _begin(self, number: int, overrides: list[str], folder: Path) -> Callable[[], str]:
        order = {ORDER: json.dumps([os.getpid(), number, overrides])}
        with (folder / OUTPUT).open("ab") as output:
            process = self._running[number] = subprocess.Popen(
                self._command,
                env=self._environment(self.places[number]) | order,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def wait() -> str:
            code = process.wait()
            kill_group(self._running.pop(number).pid)  # Its other ranks, and its data loaders.
            how = f"ended with exit code {code}"
            if code < 0:
                how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
            return f"Its process {how}, before the app had returned. See {number}/{OUTPUT}."

        return wait

    def _environment(self, place: int) -> dict[str, str]:
        variables = {"PYTHONUNBUFFERED": "1"}  # Or a killed run would lose its last lines.
        if self.size > 1:
            variables["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // self.size))
        variables |= os.environ
        if share := len(self._devices) // self.size:
            variables[_VISIBLE] = ",".join(self._devices[place * share : (place + 1) * share])
        return variables


class Launches(Workers):
    """Hands each run to a launcher by itself, so that no run waits for another or dies with it."""

    def __init__(self, size: int, launcher: Launcher) -> None:
        super().__init__(size)
        self._launcher = launcher

    def _begin(self, number: int, overrides: list[str], folder: Path) -> Callable[[], str]:
        def wait() -> str:
            try:
                [job] = self._launcher.launch([overrides], number)
                _ = job.return_value
            except BaseException as error:  # Or the search would wait for this thread for ever.
                (folder / "error.txt").write_text(str(error), encoding="utf-8")
                return f"Its job ended with {type(error).__name__}. See {number}/error.txt."
            return "Its job left no result. Jobs must share the search's folder."

        return wait


def this_command() -> list[str]:
    """The arguments that Python was started with, whatever the working folder has become."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None:
        raise ConfigError(
            "The tuner starts the app's script again for each run, and this session has no script. "
            "Put the app in a file, and start that."
        )
    words = sys.orig_argv[1:]
    if sys.modules["__main__"].__spec__ is None:
        at = next(at for at, word in enumerate(words) if Path(word).name == Path(script).name)
        words[at] = script
    return words


def _physical(devices: Sequence[int]) -> list[str]:
    """The names of devices that are counted, as torch counts them, among the visible ones."""
    if not devices or _VISIBLE not in os.environ:
        return list(map(str, devices))
    visible = os.environ[_VISIBLE].replace(",", " ").split()
    if max(devices) >= len(visible):
        raise ConfigError(
            f"hydra.sweeper.devices: there is no device {max(devices)}, since {_VISIBLE} shows "
            f"{len(visible)}. Count those from 0, or unset the variable."
        )
    return [visible[index] for index in devices]
