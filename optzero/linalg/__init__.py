"""Pure functions of tensors. Those named here are public, as `optzero.authoring.linalg`."""

from optzero.linalg.axes import as_matrices, matrix_shape, multiplied, unfolded
from optzero.linalg.elementwise import sign
from optzero.linalg.factors import eigh, svd
from optzero.linalg.krylov import (
    Operator,
    Solution,
    conjugate_gradients,
    length,
    minres,
    to_boundary,
)
from optzero.linalg.memory import empty_like
from optzero.linalg.polar import (
    bfloat16_is_faster,
    newton_schulz,
    polar_by_iteration,
    polar_by_svd,
    polar_express,
)
from optzero.linalg.quadratic import Quadratic, solve_definite
from optzero.linalg.roots import (
    eigenbasis,
    finite,
    inverse_root,
    leading_subspace,
    orthonormalized,
    peak_scaled,
    power_step,
)
from optzero.linalg.sketch import deflation, nystrom
from optzero.linalg.stale import growth
from optzero.linalg.symmetric import add_gram_, symmetric_product

__all__ = [
    "Operator",
    "Quadratic",
    "Solution",
    "add_gram_",
    "as_matrices",
    "bfloat16_is_faster",
    "conjugate_gradients",
    "deflation",
    "eigenbasis",
    "eigh",
    "empty_like",
    "finite",
    "growth",
    "inverse_root",
    "leading_subspace",
    "length",
    "matrix_shape",
    "minres",
    "multiplied",
    "newton_schulz",
    "nystrom",
    "orthonormalized",
    "peak_scaled",
    "polar_by_iteration",
    "polar_by_svd",
    "polar_express",
    "power_step",
    "sign",
    "solve_definite",
    "svd",
    "symmetric_product",
    "to_boundary",
    "unfolded",
]
