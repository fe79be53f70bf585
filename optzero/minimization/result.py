"""What `minimize` returns, and gives to its callback."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from torch import Tensor

from optzero.minimization.fit import Fit, Linearised
from optzero.optimizer.modular import Modular

Reason = Literal[
    "gtol",
    "ftol",
    "xtol",
    "stalled",
    "max_steps",
    "non_finite",
    "max_evals",
    "max_seconds",
    "callback",
    "running",
]


@dataclass(frozen=True)
class Result:
    """How a run of `minimize` ended. The parameters hold the point at which it did.

    `jacobian`, `covariance` and `stderr` cost one more call of the closure, when first asked for.
    They describe that point, and take the parameters as one vector in the order given.

    Attributes:
        steps: Steps of the optimizer.
        reason: The limit or the event that ended the run.
        optimizer: The one that took the steps, and can take more.

    Examples:
        >>> y = torch.tensor([1.0, 3.0], dtype=torch.float64)
        >>> mean = torch.zeros(1, dtype=torch.float64, requires_grad=True)
        >>> result = optzero.minimize(lambda: mean - y, [mean], preset="levenberg_marquardt")
        >>> print(f"{mean.item():.3f} +/- {result.stderr.item():.3f}")
        2.000 +/- 1.000
    """

    loss: float
    """The closure's own loss there, without any penalty."""
    gradient_norm: float | None
    """The projected gradient's largest absolute entry. None if the chain estimates gradients."""
    steps: int
    evaluations: int
    """Calls of the closure."""
    reason: Reason
    stops: dict[str, str]
    """Why each search or solver stopped in the last step."""
    optimizer: Modular = field(repr=False, compare=False)

    _fit: ClassVar[Fit | str] = (
        "A copied or pickled result has no closure. Read `stderr` before copying it."
    )
    """The fit that ended here, or why there is none."""

    @property
    def converged(self) -> bool:
        """Whether the run ended by meeting a tolerance."""
        return self.reason in ("gtol", "ftol", "xtol")

    @property
    def jacobian(self) -> Tensor:
        """The residuals' derivatives, a row for each. A robust `loss` weights them, as in SciPy."""
        return self._linearised.jacobian

    @cached_property
    def covariance(self) -> Tensor:
        """`(JᵀJ)⁻¹ loss / (residuals - variables)`. Infinite, with a warning, if there is none."""
        return self._linearised.covariance(self.loss)

    @property
    def stderr(self) -> Tensor:
        """The standard error of each variable: the root of the diagonal of `covariance`."""
        return self.covariance.diagonal().sqrt()

    @cached_property
    def _linearised(self) -> Linearised:
        if isinstance(self._fit, str):
            raise RuntimeError(self._fit)
        return self._fit.linearised(self.loss)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fit"}
