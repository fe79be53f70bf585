"""All that is needed to write a node, for one import line. See docs/writing-a-node.md."""

from pydantic import Field

from optzero.core.curvature import Curvature
from optzero.core.fields import (
    Beta,
    Count,
    Distribution,
    Epsilon,
    Floor,
    Function,
    NonNegative,
    Ord,
    Positive,
    Power,
    Real,
    SearchRange,
    Share,
    Static,
)
from optzero.core.flow import Flow
from optzero.core.kinds import (
    Container,
    Dense,
    PerTensor,
    Pointwise,
    Projection,
    Reshaping,
    Search,
    UsesHessian,
    WholeVector,
    action,
)
from optzero.core.node import (
    Branch,
    Branches,
    Inner,
    Node,
    Operand,
    Operands,
    Solver,
    Trait,
    Transform,
)
from optzero.core.objective import Objective
from optzero.core.registry import register
from optzero.core.selector import Match, ParamInfo, matches
from optzero.core.slots import Slot, full, identity, number, ones, ring, zeros
from optzero.core.state import State

__all__ = [
    "Beta",
    "Branch",
    "Branches",
    "Container",
    "Count",
    "Curvature",
    "Dense",
    "Distribution",
    "Epsilon",
    "Field",
    "Floor",
    "Flow",
    "Function",
    "Inner",
    "Match",
    "Node",
    "NonNegative",
    "Objective",
    "Operand",
    "Operands",
    "Ord",
    "ParamInfo",
    "PerTensor",
    "Pointwise",
    "Positive",
    "Power",
    "Projection",
    "Real",
    "Reshaping",
    "Search",
    "SearchRange",
    "Share",
    "Slot",
    "Solver",
    "State",
    "Static",
    "Trait",
    "Transform",
    "UsesHessian",
    "WholeVector",
    "action",
    "full",
    "identity",
    "matches",
    "number",
    "ones",
    "register",
    "ring",
    "zeros",
]
