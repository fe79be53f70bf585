"""Steps an optimizer until it converges."""

from optzero.minimization.result import Result
from optzero.minimization.run import minimize

__all__ = ["Result", "minimize"]
