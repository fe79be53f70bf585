"""One run of a search, as seen from the process that trains.

It leaves its result in a file, which is all that the tuner reads. So a run counts once, however
often a launcher starts it, and a result outlives the tuner.
"""

import json
import os
import reprlib
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

ORDER = "OPTZERO_RUN"
"""The environment variable with the tuner's pid, and the run's number and overrides, as JSON.

The ranks that Lightning starts inherit it, so they join that run and start no search.
"""

RESULT = "optzero-result.json"

_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "SUBMITIT_LOCAL_GLOBALID")


@dataclass
class Job:
    """Stands in for the app's main function, and writes what came of it into the run's folder.

    `SystemExit` and signals leave no result, since a pre-empted job will be run again.
    """

    main: Callable[[DictConfig], Any]

    def __call__(self, config: DictConfig) -> Any:
        from filelock import FileLock

        folder = Path(HydraConfig.get().runtime.output_dir)
        if any(os.environ.get(name, "0") != "0" for name in _RANKS):
            return None if (folder / RESULT).exists() else self._observed(config, {})
        # A job of a tuner that was killed may still be making this run.
        with FileLock(folder / ".run.lock"):
            return None if (folder / RESULT).exists() else self._lead(config, folder)

    def _lead(self, config: DictConfig, folder: Path) -> Any:
        result: dict[str, Any] = {}
        returned, start = None, time.time()
        try:
            returned = self._observed(config, result)
            result |= _as_number(returned)
        except Exception as error:
            (folder / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
            result["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        partial = folder / f"{RESULT}.partial"
        partial.write_text(json.dumps(result | {"sources": source_files(older_than=start)}))
        partial.replace(folder / RESULT)
        return returned

    def _observed(self, config: DictConfig, result: dict[str, Any]) -> Any:
        from optzero.lab.tuning.observer import observing

        with observing(result):
            start = time.perf_counter()
            try:
                return self.main(config)
            finally:
                result["seconds"] = time.perf_counter() - start


def run_ordered_job(context: HydraContext, main: TaskFunction, config: DictConfig) -> NoReturn:
    """Makes the run that `ORDER` describes, as Hydra's own launcher would, and exits."""
    tuner, number, overrides = json.loads(os.environ[ORDER])
    if os.name == "posix":
        threading.Thread(target=_end_with, args=[tuner], daemon=True).start()
    # Lightning adds overrides at the end for other ranks, and Hydra takes them only in one row.
    typed = {*config.hydra.overrides.hydra, *config.hydra.overrides.task}
    sys.argv[1:] = sorted(sys.argv[1:], key=typed.__contains__)
    setup_globals()
    job = context.config_loader.load_sweep_config(config, overrides)
    with open_dict(job):
        job.hydra.job.id = job.hydra.job.num = number
    ended = run_job(
        hydra_context=context,
        task_function=Job(main),
        config=job,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
    )
    _ = ended.return_value  # Raises what another rank has raised.
    raise SystemExit(0)


def kill_group(pid: int) -> None:
    """Ends a run's process, and on POSIX all that it has started."""
    with suppress(OSError):  # They have all ended.
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def source_files(older_than: float) -> list[str]:
    """The Python files that the app has imported, less installed and newly generated ones."""
    files = (
        getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("optzero", "optzero_lightning", "hydra_plugins")
    )
    paths = {Path(file) for file in files if isinstance(file, str) and file.endswith(".py")}
    standard = sysconfig.get_path("stdlib")
    return sorted(
        str(path)
        for path in paths
        if not {"site-packages", "dist-packages"} & set(path.parts)
        if not path.is_relative_to(standard)
        if path.is_file() and path.stat().st_mtime < older_than
    )


def _end_with(tuner: int) -> None:
    """A run has a session of its own, so a signal that ends the tuner does not reach it."""
    with suppress(OSError):
        while True:
            os.kill(tuner, 0)
            time.sleep(0.5)
    kill_group(os.getpid())


def _as_number(returned: Any) -> dict[str, Any]:
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(returned, str | bool):
            return {"score": float(returned)}
    return {"returned": "nothing" if returned is None else reprlib.repr(returned)}
