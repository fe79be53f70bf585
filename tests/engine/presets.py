"""The presets that have only pointwise nodes."""

import optzero
from optzero.core.kinds import Pointwise
from optzero.core.node import walk
from optzero.engine.stages.stage import runs_as

POINTWISE_PRESETS = [
    name
    for name in optzero.presets
    if all(runs_as(node, Pointwise) for _, node in walk(optzero.Spec(preset=name)._blueprint.chain))
]
