"""What an optimizer remembers of its run, apart from its state. It outlasts each engine."""

from dataclasses import dataclass, field

from optzero.engine.distributed.replicas import Replicas
from optzero.engine.watch import Watch


@dataclass
class RunInfo:
    evaluations: int = 0
    """How often a closure has been called."""
    stops: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each node that reported in the last step, by label: its reason and any remark."""
    repeatable: bool = False
    """Whether the closure is the same function at every step, as it is under `minimize`."""
    replicas: Replicas = field(default_factory=Replicas)
    watch: Watch | None = None
    """During a step that a monitor looks at: where the stages note what they see."""
    warned_of_differences: bool = False
    warned_of_sparsity: bool = False

    def report(self, label: str, reason: str, remark: str = "") -> None:
        self.stops[label] = reason, remark
