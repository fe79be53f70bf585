"""The reasons that nodes give to `state.report`, and that users read in `optimizer.stops`."""

from enum import Enum


class Stop(str, Enum):
    """Why a search or a solver ended. Each member equals its text. A node may report other text.

    Attributes:
        CONVERGED: The solver reached its tolerance.
        MAX_ITERATIONS: The solver used all its iterations.
        BOUNDARY: It reached the trust region's edge, or a bound on a variable.
        NEGATIVE_CURVATURE: It met a direction in which the model curves down.
        SINGULAR: The curvature has no inverse.
        BREAKDOWN: The solver could not go on.
        ARMIJO: The step lowers the loss enough.
        WOLFE: The step meets the strong Wolfe conditions.
        ACCEPTED: The trust region accepted a step.
        MAX_EVALS: The search used all its trial points.
        ROUNDING: Further trial steps would be lost in rounding.
        STATIONARY: The gradient is zero.
        NO_STEP: The direction or `lr` is zero.
        NOT_DOWNHILL: The direction does not lower the loss.
        REACHED_F_STAR: The loss is at its stated minimum.
        NON_FINITE: The loss, the gradient or the step is not finite.
        NON_FINITE_CURVATURE: The curvature is not finite.
        ACCUMULATING: Gradients are still being added up.
        NON_FINITE_GRADIENT: A guard has skipped the step.
        SPIKE: A guard has skipped the step, as its gradient was far larger than usual.

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = optzero.build([x], chain=["Backtracking"])
        >>> _ = optimizer.step(lambda: (x - 3).square().sum())
        >>> optimizer.stops["Backtracking"] == Stop.ARMIJO
        True
    """

    CONVERGED = "converged"
    MAX_ITERATIONS = "max_iterations"
    BOUNDARY = "boundary"
    NEGATIVE_CURVATURE = "negative_curvature"
    SINGULAR = "singular"
    BREAKDOWN = "breakdown"
    ARMIJO = "armijo"
    WOLFE = "wolfe"
    ACCEPTED = "accepted"
    MAX_EVALS = "max_evals"
    ROUNDING = "rounding"
    STATIONARY = "stationary"
    NO_STEP = "no_step"
    NOT_DOWNHILL = "not_downhill"
    REACHED_F_STAR = "reached_f_star"
    NON_FINITE = "non_finite"
    NON_FINITE_CURVATURE = "non_finite_curvature"
    ACCUMULATING = "accumulating"
    NON_FINITE_GRADIENT = "non-finite gradient"
    SPIKE = "spike"

    def __str__(self) -> str:
        return str(self.value)
