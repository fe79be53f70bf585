"""All that is needed to write a node, for one import line. See docs/writing-a-node.md."""

from pydantic import Field

from optzero import linalg
from optzero.core.bounds import Bounds
from optzero.core.curvature import Curvature, Factor
from optzero.core.curve import curve
from optzero.core.errors import suggest, warn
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
from optzero.core.functions import ELEMENTWISE
from optzero.core.kinds import (
    Container,
    Dense,
    PerTensor,
    Pointwise,
    Projection,
    Proximal,
    Reshaping,
    Search,
    UsesHessian,
    WholeVector,
    action,
)
from optzero.core.names import register
from optzero.core.node import (
    Branch,
    Branches,
    Chain,
    Inner,
    Node,
    Operand,
    Operands,
    Solver,
    Trait,
    Transform,
    label,
    walk,
)
from optzero.core.objective import DerivedObjective, Objective, lacks_double_backward
from optzero.core.selector import Match, ParamInfo, matches
from optzero.core.separable import Separable
from optzero.core.slots import Slot, full, identity, number, ones, ring, scalar, zeros
from optzero.core.space import Tensors, masked
from optzero.core.state import (
    ContainerState,
    PerTensorState,
    PointwiseState,
    ProjectionState,
    ProximalState,
    State,
    WholeVectorState,
)
from optzero.core.stops import Stop
from optzero.core.trace import NoGraph, Residual, Traced

__all__ = [
    "ELEMENTWISE",
    "Beta",
    "Bounds",
    "Branch",
    "Branches",
    "Chain",
    "Container",
    "ContainerState",
    "Count",
    "Curvature",
    "Dense",
    "DerivedObjective",
    "Distribution",
    "Epsilon",
    "Factor",
    "Field",
    "Floor",
    "Flow",
    "Function",
    "Inner",
    "Match",
    "NoGraph",
    "Node",
    "NonNegative",
    "Objective",
    "Operand",
    "Operands",
    "Ord",
    "ParamInfo",
    "PerTensor",
    "PerTensorState",
    "Pointwise",
    "PointwiseState",
    "Positive",
    "Power",
    "Projection",
    "ProjectionState",
    "Proximal",
    "ProximalState",
    "Real",
    "Reshaping",
    "Residual",
    "Search",
    "SearchRange",
    "Separable",
    "Share",
    "Slot",
    "Solver",
    "State",
    "Static",
    "Stop",
    "Tensors",
    "Traced",
    "Trait",
    "Transform",
    "UsesHessian",
    "WholeVector",
    "WholeVectorState",
    "action",
    "curve",
    "full",
    "identity",
    "label",
    "lacks_double_backward",
    "linalg",
    "masked",
    "matches",
    "number",
    "ones",
    "register",
    "ring",
    "scalar",
    "suggest",
    "walk",
    "warn",
    "zeros",
]
