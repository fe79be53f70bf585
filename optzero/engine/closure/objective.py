"""The objective that the user's closure defines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from optzero.core.errors import warn
from optzero.core.objective import Objective, Trials
from optzero.core.space import Tensors, masked
from optzero.core.trace import NoGraph, Residual, Trace, Traced
from optzero.engine.closure.call import Call, KeepGraph, as_real, differentiate, hides_loss, is_cut
from optzero.engine.closure.evaluator import Evaluator
from optzero.engine.closure.gradients import Gradients
from optzero.engine.distributed import is_sharded
from optzero.engine.state.floats import has_float64
from optzero.linalg import empty_like


class ClosureObjective(Gradients):
    """The loss and its derivatives at one point, from calls of the closure.

    The point is where the step began, less `step` if that is given. `trials` collects evaluated
    points, so that under `minimize` the next step can reuse one. It must be a weak proxy, since it
    holds objectives in turn.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        trials: Trials | None,
        step: Tensor | None = None,
        active: Sequence[bool] | None = None,
        gradient: bool = True,
    ) -> None:
        self._evaluator = evaluator
        self._info = evaluator.info
        self._trials = trials
        self._step = step
        self._active = active
        self._with_backward = gradient and not self._info.estimates
        self._call: Call | None = None
        self.space = self._info.space

    def begin(self, known: Objective | None) -> None:
        """Calls the closure, unless `known` is an earlier evaluation at the same point.

        A closure that draws random numbers is always called, so that each step has its own.
        """
        if isinstance(known, ClosureObjective) and not known._evaluated.drew:
            self._call, self._with_backward = known._call, known._with_backward
            kept = ("loss", "value", "grads", "gradient")
            vars(self).update({name: vars(known)[name] for name in kept if name in vars(known)})
        else:
            self._call = self._evaluator.first()
        if self._info.needs_loss and self._call is not None and self._call.result is not None:
            self._remember()

    def take_over(self, other: "ClosureObjective") -> None:
        """In place of `begin`: uses the call that a replaced engine made in this step."""
        self._call = self._evaluator.take_over(other._evaluator, other._evaluated)

    @property
    def returned(self) -> Any:
        """What `step` returns: the closure's own result, unless that is a residual."""
        return self.loss if self.is_residual else self._evaluated.result

    @cached_property
    def _values(self) -> list[Tensor] | None:
        return None if self._step is None else self._evaluator.after(self._step, self.active)

    @property
    def params(self) -> Sequence[Tensor]:
        return self._values or self._info.data

    @property
    def active(self) -> Sequence[bool]:
        if self._active is None:
            if self._info.estimates:
                trainable = [leaf.requires_grad for leaf in self._info.leaves]
                self._active = trainable if any(trainable) else [True] * len(trainable)
            else:
                self._active = [grad is not None for grad in self.grads]
        return self._active

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        if not self._info.probes:
            return super().moved(step, gradient)
        total = empty_like(step).copy_(step) if self._step is None else self._step + step
        return ClosureObjective(self._evaluator, self._trials, total, self.active, gradient)

    @property
    def _evaluated(self) -> Call:
        if self._call is None:
            # If the closure is repeatable, this may be the next step's point: keep its graph.
            keep_graph = self._trials is not None and self._info.keeps_graph
            self._call = self._evaluator.again(self._values, self._with_backward, keep_graph)
            self._remember()
        return self._call

    def _remember(self) -> None:
        if self._trials is not None:
            _ = self.point, self.value  # Caches both, before the parameters move.
            self._trials.add(self)

    @property
    def is_residual(self) -> bool:
        """Whether the closure returned a vector of residuals, whose sum of squares is the loss."""
        result = self._evaluated.result
        if self._evaluated.set_grads or not isinstance(result, Tensor) or not result.ndim:
            return False
        return result.numel() != 1 or result.is_complex() or self._info.needs_residuals

    @cached_property
    def _attached(self) -> Tensor:
        """This rank's loss, with whatever graph the closure left on it."""
        result, name = self._evaluated.result, self._info.needs_loss or "The optimizer"
        if isinstance(result, int | float) or hasattr(result, "__array_interface__"):
            device = self.space.device
            widest = torch.float64 if has_float64(device) else torch.float32
            result = torch.tensor(result, dtype=widest, device=device)
        if not isinstance(result, Tensor) or not (self.is_residual or result.numel() == 1):
            got = tuple(result.shape) if isinstance(result, Tensor) else repr(result)
            raise RuntimeError(
                f"{name} needs the loss, but the closure returned {got}. Return the loss, or "
                "return residuals without calling backward."
            )
        if result.is_complex() and not self.is_residual:
            raise RuntimeError(
                f"{name} needs a real loss, but the closure returned a complex one. Return its "
                "real part or its modulus, or return residuals with an axis."
            )
        with torch.enable_grad():
            result = as_real(result)
            result = result.to(torch.promote_types(result.dtype, torch.float32))
            return result.square().sum() if self.is_residual else result.reshape(())

    @cached_property
    def loss(self) -> Tensor:
        loss: Any = self._attached.detach()
        loss = loss.full_tensor() if is_sharded(loss) else loss
        return self._info.replicas.mean(loss)

    @cached_property
    def grads(self) -> Tensors:  # type: ignore[override]
        call, info = self._evaluated, self._info
        if not call.set_grads and self._evaluator.takes_backward and not self._with_backward:
            self._with_backward = True
            call = self._call = self._evaluator.again(self._values, True, keep_graph=False)
            vars(self).pop("_attached", None)
        grads = self._usable(call.grads if call.set_grads else self._differentiated(call))
        if info.needs_loss and call.set_grads:
            grads = list(info.replicas.averaged(grads))
        grads = grads if self._active is None else masked(grads, self._active)
        if info.probes and self._step is None:  # Later calls may overwrite `.grad`: copy it.
            with torch.no_grad():
                self.gradient = self.space.flatten(grads)
            return masked(self.space.unflatten(self.gradient), [own is not None for own in grads])
        return grads

    @cached_property
    def gradient(self) -> Tensor:
        grads = self.grads  # Copying them may have joined them.
        return self.gradient if "gradient" in vars(self) else self.space.flatten(grads)

    def pause(self, paused: Sequence[bool]) -> None:
        self._active = [was and not out for was, out in zip(self.active, paused, strict=True)]
        if "grads" in vars(self):
            self.grads = masked(self.grads, self._active)
        vars(self).pop("gradient", None)

    def _differentiated(self, call: Call) -> list[Tensor | None]:
        """The gradient of a result on which the closure did not call backward."""
        info = self._info
        if isinstance(call.result, Tensor) and call.result.requires_grad:
            try:
                with self._evaluator.placed(self._values):
                    if info.sharded:  # Only a real backward pass makes FSDP reduce gradients.
                        for leaf in info.leaves:
                            leaf.grad = None
                        self._attached.backward()
                        return [leaf.grad for leaf in info.leaves]
                    keep = info.keeps_graph or self.is_residual
                    grads = differentiate(self._attached, info.leaves, retain_graph=keep)
                return [None if grad is None else info.replicas.mean(grad) for grad in grads]
            except RuntimeError as error:
                if "a second time" not in str(error):
                    raise
        if all(grad is None for grad in call.grads) and hides_loss(call.result, info.leaves):
            raise RuntimeError(
                f"The closure returned a {type(call.result).__name__} and did not call backward. "
                "Call backward in it, or return one tensor: the loss, or all the residuals."
            )
        if call.touched:  # The closure wrote zeros: the gradient at a stationary point.
            return call.grads
        # As in torch, a closure may just return the loss of a backward pass that came before it.
        repeater = info.probes or (self._trials is not None and "minimize")
        if not repeater or call.result is None:
            return call.grads
        # A closure may skip its backward pass where the loss is not finite.
        if (self._step is not None or not info.probes) and not self.loss.isfinite():
            return [torch.full_like(data, torch.nan) for data in info.data]
        raise RuntimeError(
            f"{repeater} evaluates the closure again, but the closure gives no gradient: it "
            "neither called backward nor returned a loss that can be differentiated. Compute the "
            "loss inside it."
        )

    @cached_property
    def _graph(self) -> KeepGraph:
        """The differentiable gradients here. The closure is called again if none were kept."""
        call = self._evaluated
        if call.graph is None:
            call = self._evaluator.again(self._values, backward=True, keep_graph=True)
        graph = call.graph
        assert graph is not None
        attached = isinstance(call.result, Tensor) and call.result.requires_grad
        if attached and not call.set_grads and not graph.has_result:
            graph.has_result = True  # A later step at this point shares the call.
            with torch.enable_grad(), self._evaluator.placed(self._values):
                graph.add(as_real(call.result).square().sum() if self.is_residual else call.result)
        return graph

    @cached_property
    def traced(self) -> Traced:
        expected, replicas = self.gradient, self._info.replicas
        graph = self._graph
        if graph.failure or graph.loss is None:
            raise NoGraph(graph.failure or "the closure sets its gradients by hand")
        with torch.enable_grad():
            gradient = replicas.mean(self.space.flatten(masked(graph.grads, self.active)))
            attached = replicas.mean(graph.loss)
            loss = self.loss + (attached - attached.detach())
        if is_cut(gradient):
            raise NoGraph("the model holds a function that is only once differentiable")
        rounding = max(torch.finfo(data.dtype).eps for data in self._info.data)
        difference = torch.sub(gradient.detach(), expected, out=empty_like(expected))
        if difference.norm() > rounding**0.5 * expected.norm():
            raise NoGraph("the closure edits its gradients after backward")
        return Traced(loss, gradient, self._trace)

    @cached_property
    def residual(self) -> Residual:
        if not self.is_residual:
            raise RuntimeError(
                f"{self._info.needs_loss} needs residuals. Have the closure return them, as a "
                "tensor with at least one axis, without calling backward."
            )
        if self._info.replicas.size > 1:
            raise RuntimeError(
                f"{self._info.needs_loss} needs residuals, which DistributedDataParallel spreads "
                "over its ranks. Run it in one process, or use Newton or NewtonCG."
            )
        with torch.enable_grad():
            return Residual(
                as_real(self._evaluated.result).reshape(-1).to(self.space.dtype), self._trace
            )

    @property
    def _trace(self) -> Trace:
        info = self._info
        pairs = zip(info.leaves, self.active, strict=True)
        leaves = [leaf if active and leaf.requires_grad else None for leaf, active in pairs]
        trace = Trace(leaves, self.space, around=partial(self._evaluator.placed, self._values))
        return (
            trace
            if info.replicas.size == 1
            else replace(trace, to_space=info.replicas.mean, batches=False)
        )

    def note_differences(self, reason: str) -> None:
        if not self._info.run_info.warned_of_differences:
            self._info.run_info.warned_of_differences = True
            warn(f"Hessian products come from differences of gradients, because {reason}.")
