"""The file in which a run keeps what its optimizer's monitor has measured."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from optzero.lab.training.files import replacing
from optzero.optimizer.modular import Modular
from optzero.optimizer.monitor import Reading
from optzero.optimizer.monitor.places import Place

HEALTH = "optzero-health.json"


class Health(BaseModel):
    """The contents of that file."""

    parameters: list[Place] = []
    """In their model's order."""
    readings: list[Reading] = []
    skipped: dict[str, int] = {}
    """How many steps each guard has refused."""
    fault: str = ""
    """What was said of the first value that was not finite."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    @classmethod
    def found_in(cls, folder: Path) -> "Health | None":
        """The folder's, if it has one that can be read."""
        try:
            return cls.model_validate_json((folder / HEALTH).read_bytes())
        except (OSError, ValidationError):
            return None


class HealthFile:
    """Keeps a folder's file up to date. A run that is `resuming` adds to the readings in it."""

    def __init__(self, folder: Path, resuming: bool) -> None:
        self._folder = folder
        self._earlier = (Health.found_in(folder) if resuming else None) or Health()
        self._saved: tuple[int, int, object] = 0, 0, None
        self._may_be_stale = not resuming

    def update(self, optimizer: object) -> None:
        if self._may_be_stale:  # An earlier run's figures would pass for this one's.
            (self._folder / HEALTH).unlink(missing_ok=True)
            self._may_be_stale = False
        if not isinstance(optimizer, Modular):
            return
        monitor = optimizer._binding.monitor
        fault, history = monitor.faults.first, monitor.history
        if self._saved == (news := (monitor.step, monitor.skipped.total(), fault)):
            return
        earlier = [
            own for own in self._earlier.readings if not history or own.step < history[0].step
        ]
        known = {place.name: place for place in self._earlier.parameters}
        health = Health(
            parameters=[known.get(place.name, place) for place in monitor.places.of.values()],
            skipped=Counter(self._earlier.skipped) + monitor.skipped,
            readings=[*earlier, *map(_rounded, history)],
            fault=fault.message if fault else "",
        )
        with replacing(self._folder / HEALTH) as file:
            file.write(health.model_dump_json().encode())
        self._saved = news


def _rounded(reading: Reading) -> Reading:
    return Reading(reading.step, {key: float(f"{own:.6g}") for key, own in reading.figures.items()})
