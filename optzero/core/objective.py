"""The function being minimised, at one point. Everything is computed on demand, and once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from optzero.core.bounds import Bounds
from optzero.core.curvature import Curvature
from optzero.core.fields import HvpMethod
from optzero.core.space import Space, Tensors, masked
from optzero.core.trace import NoGraph, Residual, Traced


class Objective:
    """The loss and its derivatives at one point, with all parameters as one vector.

    Nodes read `value`, `gradient`, `point`, `moved`, `hessian` and `residual`. A subclass defines
    `params`, `active`, `loss`, `grads` and `moved`, and `traced` if it has an autograd graph.

    Examples:
        >>> class Look(WholeVector):
        ...     traits = Trait.HESSIAN
        ...
        ...     def apply(self, update, state):
        ...         here = state.objective
        ...         print(here.value, here.gradient.item(), here.hessian().matrix.item())
        ...         print(here.moved(torch.ones(1)).value, here.mapped(torch.sqrt).value)
        ...         print(here.with_gradient(lambda at: -at.point).gradient.item())
        ...         print(here.with_grads([torch.ones(1)]).gradient.item())
        ...         print(here.proximal(here.point, rate=1.0).item())
        ...         return update
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> _ = optzero.Modular([x], Look(), lr=1).step(lambda: x.square().sum())
        9.0 6.0 2.0
        4.0 3.0
        -3.0
        1.0
        3.0
    """

    space: Space

    @property
    def params(self) -> Sequence[Tensor]:
        """The parameters at this point."""
        raise NotImplementedError

    @property
    def active(self) -> Sequence[bool]:
        """Which parameters may move in this step."""
        raise NotImplementedError

    @property
    def loss(self) -> Tensor:
        """The loss, as a tensor."""
        raise NotImplementedError

    @property
    def grads(self) -> Tensors:
        """Each parameter's gradient, or None for one that takes no part."""
        raise NotImplementedError

    def moved(self, step: Tensor, gradient: bool = True) -> "Objective":
        """The objective at `point` less `step`. The parameters themselves stay where they are.

        Reading its value, its gradient or both costs one call of the closure. Set `gradient` to
        False if the value will probably be enough: a gradient may then cost a second.
        """
        raise NotImplementedError

    @property
    def traced(self) -> Traced:
        """The loss and gradient with their graph. Raises `NoGraph` if there is none."""
        raise NoGraph("the gradient does not come from autograd")

    @property
    def residual(self) -> Residual:
        """The residuals, if the closure returns them."""
        raise RuntimeError("This objective is not a sum of squared residuals.")

    @property
    def bounds(self) -> Bounds | None:
        """The steps that the chain's constraints allow, if it has any. `moved` clamps to them."""
        return None

    def proximal(self, point: Tensor, rate: float) -> Tensor:
        """`point` after the chain's constraints and penalties, at the step size `rate`."""
        return point

    @property
    def projected_gradient(self) -> Tensor:
        """The gradient, with zeros where it pushes against a bound."""
        return self.gradient if self.bounds is None else self.bounds.projected(self.gradient)

    def note_differences(self, reason: str) -> None:
        """Called with the `reason` when `hvp_method: auto` falls back to differences."""

    @cached_property
    def value(self) -> float:
        """The loss, as a number."""
        return float(self.loss)

    @cached_property
    def gradient(self) -> Tensor:
        """The gradient, as one vector."""
        return self.space.flatten(self.grads)

    @cached_property
    def point(self) -> Tensor:
        """The parameters, as one vector."""
        return self.space.flatten(self.params)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Objective":
        """The objective whose loss is `function` of this one, which autograd must follow."""
        return _Mapped(self, function)

    def with_gradient(self, estimate: Callable[["Objective"], Tensor]) -> "Objective":
        """The same loss, whose gradient at any point is `estimate` of the objective there."""
        return _Estimated(self, estimate)

    def with_grads(self, grads: Tensors) -> "Objective":
        """The same objective, with `grads` as its gradient at this point only."""
        return _Overridden(self, grads)

    def hessian(self, method: HvpMethod = "auto", h: float = 1e-3) -> Curvature:
        """The Hessian as an operator, by autograd or differences over `h`, as `method` says."""
        exact = method in ("auto", "autograd")

        def by_autograd(compute: Callable[[Traced], Tensor]) -> Tensor | None:
            nonlocal exact
            try:
                return compute(self.traced) if exact else None
            except RuntimeError as error:
                if not (isinstance(error, NoGraph) or lacks_double_backward(error)):
                    raise
                if method == "autograd":
                    raise NoGraph(
                        f"hvp_method is autograd, but {error}. Set it to auto or central."
                    ) from error
                self.note_differences(str(error))
                exact = False
                return None

        def product(vector: Tensor) -> Tensor:
            found = by_autograd(lambda at: at.trace.pull(at.gradient, vector))
            return self._differences(vector, h, method != "forward") if found is None else found

        def dense() -> Tensor:
            found = by_autograd(lambda at: at.trace.jacobian(at.gradient))
            found = Curvature(product, self.gradient).by_columns() if found is None else found
            return (found + found.T) / 2

        return Curvature(product, self.gradient, dense)

    def _differences(self, vector: Tensor, h: float, central: bool) -> Tensor:
        largest = float(vector.abs().max())
        if largest == 0:
            return torch.zeros_like(vector)
        length = largest * float((vector / largest).norm())  # Safe from underflow.
        step = vector / length * h
        if (bounds := self.bounds) is not None:
            # The two ends are shifted together, and brought closer, until both are within bounds.
            step = step.where(bounds.least < bounds.most, 0)
            widths = (bounds.most - bounds.least) / (2 * step.abs())
            share = min(1.0, float(widths.where(step != 0, 1).min()))
            step, h = step * share, h * share
            centre = torch.zeros_like(step).clamp(
                bounds.least + step.abs(), bounds.most - step.abs()
            )
            if centre.any():
                change = self.moved(centre - step).gradient - self.moved(centre + step).gradient
                return change * (length / (2 * h))
        ahead = self.moved(-step).gradient
        if central:
            return (ahead - self.moved(step).gradient) * (length / (2 * h))
        return (ahead - self.gradient) * (length / h)


def lacks_double_backward(error: RuntimeError) -> bool:
    """Recognises autograd's refusal of a second derivative, as for fused attention.

    Args:
        error: What a backward pass raised.

    Returns:
        Whether it is such a refusal, so that differences should be used.

    Examples:
        >>> lacks_double_backward(RuntimeError("derivative for aten::fused is not implemented"))
        True
    """
    signs = ("not implemented", "double backward", "donated buffer", "differentiate twice")
    return any(sign in str(error) for sign in signs)


class DerivedObjective(Objective):
    """A base for changed objectives. Override `grads`, `moved`, and whatever else changes.

    Args:
        parent: The objective from which it takes the point, the loss and the constraints.

    Examples:
        >>> class Uphill(DerivedObjective):
        ...     loss = property(lambda self: -self.parent.loss)
        ...     grads = property(lambda self: [-grad for grad in self.parent.grads])
        ...
        ...     def moved(self, step, gradient=True):
        ...         return Uphill(self.parent.moved(step, gradient))
        >>> class Maximize(Reshaping):
        ...     def apply(self, objective, state):
        ...         return Uphill(objective)
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> _ = optzero.Modular([x], Maximize(), lr=0.5).step(lambda: x.square().sum())
        >>> x.item()
        6.0
    """

    def __init__(self, parent: Objective) -> None:
        self.parent = parent
        self.space = parent.space

    @property
    def params(self) -> Sequence[Tensor]:
        return self.parent.params

    @property
    def active(self) -> Sequence[bool]:
        return self.parent.active

    @property
    def loss(self) -> Tensor:
        return self.parent.loss

    @property
    def bounds(self) -> Bounds | None:
        return self.parent.bounds

    def proximal(self, point: Tensor, rate: float) -> Tensor:
        return self.parent.proximal(point, rate)

    def note_differences(self, reason: str) -> None:
        self.parent.note_differences(reason)


class _Mapped(DerivedObjective):
    def __init__(self, parent: Objective, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(parent)
        self._function = function

    @cached_property
    def loss(self) -> Tensor:
        return self._function(self.parent.loss)

    def _slope_at(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            loss = loss if loss.requires_grad else loss.detach().requires_grad_()
            mapped = self._function(loss)
            return mapped, torch.autograd.grad(mapped, loss, create_graph=True)[0]

    @cached_property
    def _slope(self) -> Tensor:
        return self._slope_at(self.parent.loss)[1].detach()

    @cached_property
    def grads(self) -> Tensors:
        grads = self.parent.grads  # Asked for first, since the loss then comes with them.
        scaled = [grad * self._slope.to(grad.device) for grad in self.space.filled(grads)]
        return masked(scaled, [grad is not None for grad in grads])

    @property
    def bounds(self) -> Bounds | None:
        bounds = self.parent.bounds
        if bounds is None or bounds.l1_slope is None:
            return bounds
        return replace(bounds, l1_slope=bounds.l1_slope * self._slope.to(bounds.l1_slope))

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        return _Mapped(self.parent.moved(step, gradient), self._function)

    @cached_property
    def traced(self) -> Traced:
        inner = self.parent.traced
        loss, slope = self._slope_at(inner.loss)
        with torch.enable_grad():
            return Traced(loss, inner.gradient * slope, inner.trace)

    @cached_property
    def residual(self) -> Residual:
        """Scaled so that `Jᵀr` is the mapped gradient. `JᵀJ` omits the map's second derivative."""
        inner = self.parent.residual
        if self._slope < 0:
            raise RuntimeError("A homotopy that decreases in the loss leaves no sum of squares.")
        with torch.enable_grad():
            return Residual(inner.attached * self._slope.sqrt(), inner.trace)


class _Estimated(DerivedObjective):
    def __init__(self, parent: Objective, estimate: Callable[[Objective], Tensor]) -> None:
        super().__init__(parent)
        self._estimate = estimate

    @cached_property
    def grads(self) -> Tensors:
        return masked(self.space.unflatten(self._estimate(self.parent)), self.active)

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        return _Estimated(self.parent.moved(step, gradient=False), self._estimate)


class _Overridden(DerivedObjective):
    def __init__(self, parent: Objective, grads: Tensors) -> None:
        super().__init__(parent)
        self._grads = grads

    @property
    def active(self) -> Sequence[bool]:
        return [grad is not None for grad in self._grads]

    @property
    def grads(self) -> Tensors:
        return self._grads

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        return self.parent.moved(step, gradient)

    @property
    def traced(self) -> Traced:
        return self.parent.traced


class Trials:
    """Remembers the trial points that a search is likely to accept: its last and its lowest."""

    def __init__(self) -> None:
        self._kept: list[Objective] = []

    def add(self, trial: Objective) -> None:
        finite = [kept for kept in self._kept if kept.value == kept.value and kept is not trial]
        self._kept = [*sorted(finite, key=lambda kept: kept.value)[:1], trial]

    def take(self, point: Tensor) -> Objective | None:
        """The trial at this point, if it was kept. The others are forgotten."""
        kept, self._kept = self._kept, []
        return next((trial for trial in kept if torch.equal(trial.point, point)), None)
