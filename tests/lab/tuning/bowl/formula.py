import math


def loss(preset, lr, seed=0, size=1):
    """Least for `soap`, and at a rate of 0.004 over the size."""
    floor = {None: 1.0, "soap": 0.9}.get(preset, 0.95)
    return floor * (1 + seed / 100) + math.log2(lr * size / 0.004) ** 2 / (7 * math.pi)
