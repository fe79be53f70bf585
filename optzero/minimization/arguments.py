"""Checks the arguments of `minimize`, and reads its `bounds`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from optzero.core.constraints import unhonoured
from optzero.core.errors import ConfigError, Fault, shown, suggest
from optzero.core.node import Chain
from optzero.core.separable import rounded_inwards
from optzero.engine.constraints.region import Interval
from optzero.engine.distributed import is_sharded
from optzero.minimization.robust import LOSSES


def check(closure: object, **given: Any) -> None:
    """Raises every fault of the arguments that need no optimizer to be judged."""
    if not callable(closure) or isinstance(closure, torch.nn.Module):
        raise TypeError(
            f"minimize takes the closure first and the parameters second, but the first is a "
            f"{type(closure).__name__}. Pass a function of no arguments that returns the loss."
        )
    faults = []

    def expect(name: str, holds: bool, wanted: str, advice: str = "") -> None:
        if not holds:
            faults.append(Fault((name,), f"expected {wanted}, not {shown(given[name])}.{advice}"))

    def at_least(name: str, kind: type, least: float) -> bool:
        optional = name not in ("ftol", "xtol", "f_scale") and given[name] is None
        return optional or (isinstance(given[name], kind) and given[name] >= least)

    for name in ("gtol", "ftol", "xtol"):
        expect(name, at_least(name, Real, 0), "a number that is 0 or more", " 0 switches it off.")
    expect("max_steps", at_least("max_steps", Integral, 0), "a whole number that is 0 or more")
    expect("max_evals", at_least("max_evals", Integral, 1), "a whole number that is 1 or more")
    expect("max_seconds", at_least("max_seconds", Real, 0), "a number that is 0 or more")
    has_scale = at_least("f_scale", Real, math.ulp(0)) and given["f_scale"] < math.inf
    expect("f_scale", has_scale, "a finite number above 0")
    loss, losses = given["loss"], ["linear", *LOSSES]
    expect("loss", loss in losses, f"one of {', '.join(losses)}", suggest(loss, losses))
    callback = given["callback"]
    expect("callback", callback is None or callable(callback), "a function of the result so far")
    expect("progress", isinstance(given["progress"], bool), "True or False")
    if faults:
        raise ConfigError(faults)


def read_bounds(bounds: Any, names: Mapping[Tensor, str], chain: Chain) -> dict[Tensor, Interval]:
    """Each bounded parameter's bounds, in its own dtype. `names` has them all, in order."""
    if bounds is None:
        return {}
    is_list = isinstance(bounds, list | tuple)
    if is_list and len(names) == 1 and len(bounds) == 2 and not any(map(_is_list, bounds)):
        bounds = [bounds]  # A lone tensor's pair needs no list around it.
    if not is_list or len(bounds) != len(names):
        listed = ", ".join(list(names.values())[:5]) + ", ..." * (len(names) > 5)
        message = (
            f"expected a list with one (lower, upper) for each parameter tensor ({listed}), which "
            f"makes {len(names)}, not {shown(bounds)}. For bounds that differ between a tensor's "
            "entries, make lower and upper tensors. SciPy's curve_fit takes (lowers, uppers): "
            "write [(lowers, uppers)] for one tensor, and list(zip(lowers, uppers)) for several."
        )
        raise ConfigError([Fault(("bounds",), message)])
    _refuse_two_readings(bounds, list(names.values()))
    found, faults = {}, []
    for index, ((param, name), pair) in enumerate(zip(names.items(), bounds, strict=True)):
        try:
            if interval := _interval(pair, param):
                found[param] = interval
        except ValueError as error:
            faults.append(Fault(("bounds", index), f"for {name}, {error}"))
    faults += [Fault(("bounds",), why) for _, why in (unhonoured(chain, True) if found else ())]
    if faults:
        raise ConfigError(faults)
    return found


def _refuse_two_readings(bounds: Sequence[Any], names: list[str]) -> None:
    """For two parameters, curve_fit's `(lowers, uppers)` has the shape of our pairs.

    The pairs are meant if that reading leaves a parameter no room, or if they are a list of
    tuples that gives both parameters some, or fixes just one.
    """
    if len(bounds) != 2 or not all(_is_list(pair) and len(pair) == 2 for pair in bounds):
        return
    (a, b), (c, d) = bounds
    if not (all(isinstance(side, Real) for side in (a, b, c, d)) and a < c and b < d):
        return
    is_odd = a > b or c > d or (a == b and c == d)
    if is_odd or not (isinstance(bounds, list) and all(isinstance(p, tuple) for p in bounds)):
        first, second = names
        message = (
            f"{shown(bounds)} can be read in two ways. As minimize reads it, with a (lower, upper) "
            f"for each parameter, {first} is within ({a}, {b}) and {second} within ({c}, {d}): for "
            "that, write a list of tuples, and to fix a parameter, freeze it. As SciPy's curve_fit "
            f"reads it, with (lowers, uppers), it means bounds={[(a, c), (b, d)]}."
        )
        raise ConfigError([Fault(("bounds",), message)])


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence)


def _interval(pair: Any, param: Tensor) -> Interval | None:
    if pair is None:
        return None
    if not (_is_list(pair) and len(pair) == 2):
        raise ValueError(f"expected (lower, upper), with None for no bound, not {shown(pair)}.")
    lower, upper = _side("lower", pair[0], param), _side("upper", pair[1], param)
    empty = (lower > upper) | (lower == math.inf) | (upper == -math.inf)
    if empty.any():
        at = tuple(empty.nonzero()[0].tolist())
        low, high = (float(side.expand(empty.shape)[at]) for side in (lower, upper))
        raise ValueError(
            f"no number lies between lower ({low:g}) and upper ({high:g})"
            f"{f' at index {list(at)}' if at else ''}. Make lower the smaller."
        )
    if (lower == -math.inf).all() and (upper == math.inf).all():
        return None
    if is_sharded(param) and empty.ndim:
        raise ValueError("which is sharded, the bounds must be numbers.")
    lower, upper = rounded_inwards(lower, upper, param.dtype)
    return lower.to(param.device), upper.to(param.device)


def _side(name: str, value: Any, param: Tensor) -> Tensor:
    if value is None:
        value = -math.inf if name == "lower" else math.inf
    try:
        side = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"{name} must be a number, a tensor or None, not {shown(value)}."
        ) from None
    sizes = zip(side.shape[::-1], param.shape[::-1], strict=False)
    if side.ndim > param.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{name} has shape {tuple(side.shape)}, which does not broadcast to the parameter's, "
            f"{tuple(param.shape)}."
        )
    if side.isnan().any():
        raise ValueError(f"{name} holds a NaN. For no bound, write None or an infinity.")
    return side
