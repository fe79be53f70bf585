"""Tells the user of steps that a guard has skipped, and ends a run that can only skip."""

from collections.abc import Mapping

from optzero.core.errors import warn
from optzero.core.node import Chain, label, walk
from optzero.core.stops import Stop


class Skips:
    """Counts the steps skipped for non-finite gradients, from what the nodes have reported.

    The counts are no part of the state: a skipped step leaves that as it was.
    """

    def __init__(self) -> None:
        self._total = 0
        self._in_a_row = 0

    def count(self, stops: Mapping[str, tuple[str, str]], chain: Chain, step: int) -> None:
        """Takes in one step's reports. Warns at the first skip, the tenth, the hundredth and on."""
        reasons = {reason: name for name, (reason, _) in stops.items()}
        if (name := reasons.get(Stop.NON_FINITE_GRADIENT)) is None:
            self._in_a_row *= Stop.ACCUMULATING in reasons  # Only an update ends a row.
            return
        self._total, self._in_a_row = self._total + 1, self._in_a_row + 1
        guards = (node for _, node in walk(chain) if label(node) == name)
        patience = getattr(next(guards, None), "patience", None)
        if patience is not None and self._in_a_row >= patience:
            raise FloatingPointError(
                f"{name} has skipped {self._in_a_row} steps in a row, up to step {step}, whose "
                "gradients held NaN or infinity. Go back to a checkpoint, and lower lr or check "
                f"the data. To go on for longer, raise nodes.{name}.patience."
            )
        if str(self._total).rstrip("0") == "1":
            count = f", and {self._total} steps so far" * (self._total > 1)
            warn(f"{name} has skipped step {step}, whose gradient held NaN or infinity{count}.")
