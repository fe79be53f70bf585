"""The callback for the `Trainer` of transformers."""

from optzero.hosts.transformers import FollowTrainer

__all__ = ["FollowTrainer"]
