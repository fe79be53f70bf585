"""How many calls of `step` make one update of the weights."""

import math

from optzero.core.node import Chain, branches


def calls_per_update(chain: Chain) -> int:
    """1, unless every route through the chain accumulates gradients. Schedules count updates.

    A node that holds its inputs back says for how many calls, in a property `calls_per_update`.
    """
    calls = 1
    for node in chain:
        calls *= getattr(node, "calls_per_update", 1)
        calls *= math.gcd(*map(calls_per_update, branches(node))) or 1
    return calls
