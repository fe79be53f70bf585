"""What every chain promises. Each check raises AssertionError with what went wrong."""

import copy
import io
import pickle
from collections.abc import Callable

import torch
from torch import Tensor

from optzero.core.node import Trait, any_has
from optzero.optimizer.modular import Spec
from optzero.testing.problem import SHAPES, Run, overlap, require, same, start

# Two orders of the same float64 operations, whose rounding a few steps have amplified.
ROUNDING = 1e-7


def _has(spec: Spec, trait: Trait) -> bool:
    return any_has(spec._blueprint.chain, trait, solvers=False)


def _takes_a_loss(spec: Spec) -> bool:
    run = Run.of(spec)
    try:
        run.advance(1, run.ordinary)
    except RuntimeError as error:
        if "needs residuals" in str(error):
            return False
        raise
    return True


def closures(spec: Spec) -> None:
    """Every form of closure gives the same steps, and `step` returns the first loss."""
    expected = Run.of(spec)
    returned = expected.optimizer.step(expected.residual)
    require(
        same(returned.detach().cpu(), returned.new_tensor(expected.losses[0]).cpu(), 1e-12),
        "step did not return the closure's first loss",
    )
    require(_has(spec, Trait.PROBES) or expected.calls == 1, "the closure was called again")
    expected.steps += 1
    expected.advance(2)
    require(expected.point.isfinite().all(), "the parameters are not finite")

    def with_backward(run: Run) -> Callable[..., Tensor]:
        return lambda backward=True: run.ordinary() if backward else run.residual().square().sum()

    forms: dict[str, Callable[[Run], Callable[..., Tensor]]] = {
        "calls backward": lambda run: run.ordinary,
        "takes `backward`": with_backward,
        "returns the bare loss": lambda run: lambda: run.residual().square().sum(),
    }
    for name, form in forms.items() if _takes_a_loss(spec) else ():
        run = Run.of(spec)
        require(
            same(run.advance(3, form(run)).point, expected.point, ROUNDING),
            f"a closure that {name} gives other steps than one that returns residuals",
        )

    run = Run.of(spec)
    before = run.point
    for _ in range(3):
        run.ordinary()
        try:
            run.optimizer.step()
        except RuntimeError as error:
            require(_has(spec, Trait.LOSS) and "needs a closure" in str(error), str(error))
            require(same(run.point, before), "a refused step moved the parameters")
            return
        run.steps += 1
    require(same(run.point, expected.point, ROUNDING), "step() differs from step(closure)")


def resuming(spec: Spec) -> None:
    """A run continues bit for bit from a `weights_only` file, a deep copy and a pickle."""
    unbroken, copies = Run.of(spec), []
    for step in range(4):
        if step in (0, 1, 3):
            file = io.BytesIO()
            torch.save(unbroken.optimizer.state_dict(), file)
            file.seek(0)
            loaded = Run.of(spec, copy.deepcopy(unbroken.params), steps=step)
            loaded.optimizer.load_state_dict(torch.load(file, weights_only=True))
            copies.append((f"a checkpoint of step {step}", loaded))
        unbroken.advance(1)
    copies.append(("a deep copy", copy.deepcopy(unbroken)))
    try:
        pickle.dumps(spec)
    except (pickle.PicklingError, AttributeError):
        pass  # A local class or a lambda, which nothing can pickle.
    else:
        copies.append(("a pickle", pickle.loads(pickle.dumps(unbroken))))
    unbroken.advance(2)
    for name, run in copies:
        torch.manual_seed(run.steps)  # The global generator must play no part.
        run.advance(unbroken.steps - run.steps)
        require(same(run.point, unbroken.point), f"the run from {name} differs")
        state = run.state()
        for key, tensor in unbroken.state().items():
            require(same(state[key], tensor), f"{key[1]} differs in the run from {name}")


def groups(spec: Spec) -> None:
    """`lr` is read at every step, and a group can be added in the middle of a run."""
    slow, fast = Run.of(spec), Run.of(spec)
    for group in slow.optimizer.param_groups:
        require(type(group) is dict, "a parameter group is not a plain dict")
        group["lr"] *= 1e-3
    require(not same(slow.advance(4).point, fast.advance(4).point), "a new lr changed nothing")

    params = start()
    run = Run(params, spec(params[:-1])).advance(2)
    before = params[-1].detach().clone()
    run.optimizer.add_param_group({"params": params[-1]})
    require(not same(run.advance(4).params[-1], before), "an added parameter did not move")


def missing_gradients(spec: Spec) -> None:
    """A parameter with no gradient stays where it is, and so does its state."""
    if _has(spec, Trait.ESTIMATES):
        return
    run = Run.of(spec).advance(2)
    run.unused, idle = [2], run.params[2]
    before, state = idle.detach().clone(), copy.deepcopy(run.state([idle]))
    run.advance(2)
    require(same(idle, before), "a parameter with no gradient moved")
    for key, tensor in run.state([idle]).items():
        require(same(tensor, state[key]), f"{key[1]} advanced with no gradient")


def aliasing(spec: Spec) -> None:
    """Gradients are not written to, and no two tensors share memory."""
    for shapes in (SHAPES, SHAPES[:1]):  # A lone tensor's gradient reaches the nodes uncopied.
        _aliasing(spec, Run.of(spec, start(shapes)))


def _aliasing(spec: Spec, run: Run) -> None:
    seen = []

    def closure() -> Tensor:
        loss = run.ordinary()
        seen.append([(p.grad, p.grad.clone()) for p in run.params if p.grad is not None])
        return loss

    if _takes_a_loss(spec):
        for _ in range(3):
            seen.clear()
            run.advance(1, closure)
            for param, (grad, values) in zip(run.params, seen[0], strict=True):
                require(param.grad is grad and same(grad, values), ".grad was written to")
    else:
        run.advance(3)
    grads = [param.grad for param in run.params if param.grad is not None]
    require(not overlap([*run.state().values(), *grads, *run.params]), "state aliases a tensor")


def layouts(spec: Spec) -> None:
    """Strides change nothing; odd shapes, mixed dtypes and zero gradients stay finite."""
    shapes = ((3, 4), (), (0, 3), (2, 3, 2, 2), (1,))
    strided = [param.detach() for param in start(shapes)]
    strided[0] = strided[0].T.contiguous().T
    strided[3] = strided[3].contiguous(memory_format=torch.channels_last)
    run = Run.of(spec, [param.requires_grad_() for param in strided]).advance(3)
    require(run.point.isfinite().all(), "0-dim or empty tensors give results that are not finite")
    expected = Run.of(spec, start(shapes)).advance(3).point
    require(same(run.point, expected, ROUNDING), "the result depends on the strides")

    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    mixed = [start(SHAPES, dtype)[index] for index, dtype in enumerate(dtypes)]
    run = Run.of(spec, mixed).advance(3)
    require(run.point.isfinite().all(), "mixed dtypes give results that are not finite")
    if spec._blueprint.state_dtype is not None:
        return
    for key, tensor in run.state().items():
        require(tensor.dtype not in dtypes[:2], f"{key[1]} is kept in low precision")


def zero_gradients(spec: Spec) -> None:
    """Zero gradients give finite parameters, at the start of a run and later."""
    run = Run.of(spec, start(dtype=torch.float32))

    def flat() -> Tensor:
        return run.residual() * 0 + 0.1

    require(run.advance(2, flat).point.isfinite().all(), "zero gradients at the start give NaN")
    require(run.advance(2).advance(2, flat).point.isfinite().all(), "later zero gradients give NaN")


def interruption(spec: Spec) -> None:
    """Whichever call of the closure is interrupted, the parameters are where the step began."""
    for fatal in (1, 2, 3):
        run = Run.of(spec).advance(1)
        run.calls, before = 0, run.point

        def closure(run: Run = run, fatal: int = fatal) -> Tensor:
            if run.calls + 1 == fatal:
                raise KeyboardInterrupt
            return run.residual()

        try:
            run.advance(1, closure)
        except KeyboardInterrupt:
            require(same(run.point, before), f"call {fatal} was interrupted, and parameters moved")
        else:
            return


def modes(spec: Spec) -> None:
    """`eval()` gives a chain with modes finite parameters, and `train()` undoes it."""
    if _has(spec, Trait.MODES):
        run = Run.of(spec).advance(4)
        before = run.point
        run.optimizer.eval()
        require(run.point.isfinite().all(), "the parameters for evaluation are not finite")
        run.optimizer.train()
        require(same(run.point, before, ROUNDING), "train() does not undo eval()")


def buckets(spec: Spec) -> None:
    """Running parameters together gives what running each alone does."""
    params = start()
    apart = Run(params, spec([{"params": [param]} for param in params]))
    if not spec._blueprint.groups:  # They reorder the parameters, and so a random node's draws.
        together = Run.of(spec).advance(4).point
        require(same(apart.advance(4).point, together, ROUNDING), "buckets change the result")


def round_trip(spec: Spec) -> None:
    """The config that a `Spec` writes out makes the same optimizer again."""
    again = Spec(**spec.keywords)
    require(again == spec, "the config changes when it is rewritten")


PROMISES = (
    closures,
    resuming,
    groups,
    missing_gradients,
    aliasing,
    layouts,
    zero_gradients,
    interruption,
    modes,
    buckets,
    round_trip,
)
