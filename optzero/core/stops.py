"""The reasons that nodes give to `state.report`, and that users read in `optimizer.stops`."""

from enum import Enum


class Stop(str, Enum):
    """Why a search or a solver ended. Each member equals its text. A node may report other text."""

    CONVERGED = "converged"  # The solver reached its tolerance.
    MAX_ITERATIONS = "max_iterations"  # The solver used all its iterations.
    BOUNDARY = "boundary"  # It reached the trust region's edge, or a bound on a variable.
    NEGATIVE_CURVATURE = "negative_curvature"  # It met a direction in which the model curves down.
    SINGULAR = "singular"  # The curvature has no inverse.
    BREAKDOWN = "breakdown"  # The solver could not go on.
    ARMIJO = "armijo"  # The step lowers the loss enough.
    WOLFE = "wolfe"  # The step meets the strong Wolfe conditions.
    ACCEPTED = "accepted"  # The trust region accepted a step.
    MAX_EVALS = "max_evals"  # The search used all its trial points.
    ROUNDING = "rounding"  # Further trial steps would be lost in rounding.
    STATIONARY = "stationary"  # The gradient is zero.
    NO_STEP = "no_step"  # The direction or `lr` is zero.
    NOT_DOWNHILL = "not_downhill"  # The direction does not lower the loss.
    REACHED_F_STAR = "reached_f_star"  # The loss is at its stated minimum.
    NON_FINITE = "non_finite"  # The loss, the gradient or the step is not finite.
    NON_FINITE_CURVATURE = "non_finite_curvature"  # The curvature is not finite.
    ACCUMULATING = "accumulating"  # Gradients are still being added up.
    NON_FINITE_GRADIENT = "non-finite gradient"  # A guard has skipped the step.
    SPIKE = "spike"  # A guard has skipped the step, as its gradient was far larger than usual.

    def __str__(self) -> str:
        return str(self.value)
