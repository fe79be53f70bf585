"""The Jacobian of a finished fit, and the uncertainty of its parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optzero.core.errors import warn
from optzero.core.space import Space
from optzero.core.trace import Residual, Trace
from optzero.engine.closure.call import as_real
from optzero.engine.constraints.region import Interval
from optzero.minimization.robust import Robust


@dataclass(frozen=True)
class Linearised:
    """A fit's Jacobian. Variables that are not `free` were fixed by the user, and have no error."""

    jacobian: Tensor
    free: Tensor
    sizes: list[tuple[str, int]]
    """Each parameter's name and number of entries."""
    eps: float
    """The precision in which the derivatives were computed."""

    def covariance(self, loss: float) -> Tensor:
        matrix, free = self.jacobian[:, self.free].cpu().double(), self.free.cpu()
        (rows, columns), inverse = matrix.shape, None
        if rows <= columns:
            why = f"{rows} residuals leave no degree of freedom for {columns} variables. Add data"
        elif not matrix.isfinite().all():
            why = "the Jacobian is not finite. Check that the model has derivatives there"
        else:
            # Columns of equal length make the test for singularity independent of units.
            peaks = matrix.abs().amax(0)
            scales = (peaks * (matrix / peaks).norm(dim=0)).where(peaks > 0, 1)
            _, values, right = torch.linalg.svd(matrix / scales, full_matrices=False)
            null = (
                values <= 10 * self.eps * math.sqrt(columns) + rows * torch.finfo(values.dtype).eps
            )
            if not null.any():
                root = right / values[:, None] / scales
                inverse = root.T @ root * (loss / (rows - columns))
            involved = free.nonzero()[right[null].norm(dim=0) > 1e-3, 0].tolist()
            why = f"the Jacobian is singular. The data do not determine {self._named(involved)}"
            why += ": fix or remove one"
        if inverse is None:
            warn(f"The standard errors are infinite, because {why}.")
            inverse = matrix.new_full((columns, columns), math.inf)
        whole = matrix.new_zeros(len(free), len(free))
        return whole.masked_scatter(free & free[:, None], inverse).to(self.jacobian)

    def _named(self, indices: list[int]) -> str:
        names = [f"{name}[{i}]" if n > 1 else name for name, n in self.sizes for i in range(n)]
        return ", ".join(names[index] for index in indices[:8]) + ", ..." * (len(indices) > 8)


@dataclass(frozen=True)
class Fit:
    """A closure that returns residuals, and the values at which a run left its parameters."""

    closure: Callable[[], Any]
    robust: Robust | None
    names: Mapping[Tensor, str]
    """The parameters, in the order in which the user gave them."""
    values: Mapping[Tensor, Tensor]
    """The values of those that were being fitted."""
    bounds: Mapping[Tensor, Interval]

    def linearised(self, loss: float) -> Linearised:
        """Calls the closure at `values`, and puts the parameters back."""
        leaves = [param if param in self.values else None for param in self.names]
        space = Space(list(self.names))
        with torch.inference_mode(False), torch.enable_grad():
            present = {param: param.detach().clone() for param in self.values}
            try:
                for param, value in self.values.items():
                    param.data.copy_(value)
                result = as_real(self.closure()).reshape(-1)
                residual = Residual(
                    result.to(torch.promote_types(space.dtype, torch.float32)), Trace(leaves, space)
                )
                eps = max(torch.finfo(tensor.dtype).eps for tensor in (result, *self.values))
                self._check_unchanged(result.detach(), loss, eps)
                jacobian = residual.jacobian().to(residual.values)
            finally:
                for param, value in present.items():
                    param.data.copy_(value)
        if self.robust:
            jacobian = jacobian * self.robust.weights(residual.values)[:, None]
        free = torch.cat([self._free(param).reshape(-1).to(space.device) for param in self.names])
        sizes = [(name, param.numel()) for param, name in self.names.items()]
        return Linearised(jacobian, free, sizes, eps)

    def _free(self, param: Tensor) -> Tensor:
        free = torch.full_like(param, param in self.values, dtype=torch.bool)
        return free & torch.lt(*self.bounds[param]) if param in self.bounds else free

    def _check_unchanged(self, residuals: Tensor, loss: float, eps: float) -> None:
        residuals = self.robust.softened(residuals) if self.robust else residuals
        found = float(residuals.cpu().double().square().sum())
        if not math.isclose(found, loss, rel_tol=eps**0.5):
            raise RuntimeError(
                f"The closure now gives a loss of {found:g} where the run found {loss:g}. It must "
                "be the same finite function as then: read `stderr` before changing its data."
            )
