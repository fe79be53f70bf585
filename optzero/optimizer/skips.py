"""Tells the user of steps that a guard has skipped, and ends a run that can only skip."""

from collections import Counter
from collections.abc import Mapping

from optzero.core.errors import warn
from optzero.core.node import Chain, label, walk
from optzero.core.stops import Stop


class Skips:
    """Counts the steps that guards have skipped, from what the nodes have reported.

    The counts are no part of the state: a skipped step leaves that as it was.
    """

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._in_a_row = 0  # Of those whose gradient was not finite.

    def count(self, stops: Mapping[str, tuple[str, str]], chain: Chain, step: int) -> None:
        """Takes in one step's reports. Warns at the first skip, the tenth, the hundredth and on."""
        reasons = {reason: (name, remark) for name, (reason, remark) in stops.items()}
        if Stop.SPIKE in reasons:
            name, remark = reasons[Stop.SPIKE]
            self._warn(Stop.SPIKE, f"{name} has skipped step {step}, a spike ({remark})")
        if Stop.NON_FINITE_GRADIENT not in reasons:
            self._in_a_row *= Stop.ACCUMULATING in reasons  # Only an update ends a row.
            return
        name, self._in_a_row = reasons[Stop.NON_FINITE_GRADIENT][0], self._in_a_row + 1
        guards = (node for _, node in walk(chain) if label(node) == name)
        patience = getattr(next(guards, None), "patience", None)
        if patience is not None and self._in_a_row >= patience:
            raise FloatingPointError(
                f"{name} has skipped {self._in_a_row} steps in a row, up to step {step}, whose "
                "gradients held NaN or infinity. Go back to a checkpoint, and lower lr or check "
                f"the data. To go on for longer, raise nodes.{name}.patience."
            )
        message = f"{name} has skipped step {step}, whose gradient held NaN or infinity"
        self._warn(Stop.NON_FINITE_GRADIENT, message)

    def _warn(self, reason: Stop, message: str) -> None:
        self._totals[reason] += 1
        if str(total := self._totals[reason]).rstrip("0") == "1":
            warn(message + f", and {total} steps so far" * (total > 1) + ".")
