"""Finds the tables whose sparse gradients can pass through a chain as they are."""

from collections.abc import Sequence

from optzero.core.kinds import Container
from optzero.core.node import Trait
from optzero.engine.chain import BoundChain
from optzero.engine.fused.buckets import sizes_for
from optzero.engine.fused.stage import FusedStage
from optzero.engine.stages.container import ContainerStage
from optzero.engine.stages.stage import Stage
from optzero.engine.stages.subsets import Subset
from optzero.engine.state.params import Param


def lazy_tables(chain: Stage, params: Sequence[Param]) -> set[Param]:
    """Those that are too large for a bucket, and of which no stage reads or moves an absent row."""
    large = (p for p in params if len(p.shape) > 1 and p.size > sizes_for(p.device).small)
    plain = (p for p in large if not (p.sharding or p.eight_bit or p.owner.is_complex()))
    return {param for param in plain if _leaves_absent_rows(chain, param, lazy=False)}


def _leaves_absent_rows(stage: Stage, param: Param, lazy: bool) -> bool:
    if param not in stage.params:
        return True
    if isinstance(stage, FusedStage):
        nodes = [site.node for site in stage.sites]
        scales = all(node.has(Trait.SCALES) or node.has(Trait.HOLDS_LR) for node in nodes)
        apart = not (stage.measures or stage.children or stage.has_scalars)
        return apart and (lazy or (scales and len(nodes) == len(stage.fused)))
    if isinstance(stage, ContainerStage):
        node = stage.site.node
        lazy |= node.has(Trait.ROWS)
        if not (
            node.has(Trait.ROWS) or (isinstance(node, Container) and node.divides_parameters())
        ):
            return False
    elif not isinstance(stage, BoundChain | Subset):
        return False
    return all(_leaves_absent_rows(child, param, lazy) for child in stage.children)
