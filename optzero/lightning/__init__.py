"""Callbacks for Lightning."""

from optzero.hosts.lightning import Follower
from optzero.lightning.callback import Callback
from optzero.lightning.record import RecordRun


class FollowTrainer(Follower, Callback):
    """Connects optzero's optimizers to a trainer. Each trainer that needs it gets it by itself.

    - Validation, checkpoints and the finished model have a chain's evaluation weights.
    - `total_steps: auto` becomes the number of steps that each optimizer will take.
    - The rate and scheduled values are logged, as `optzero/lr` and the like.

    Examples:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[FollowTrainer()])  # The same as without it.
    """


SwitchModes = FollowTrainer

__all__ = ["FollowTrainer", "RecordRun", "SwitchModes"]
