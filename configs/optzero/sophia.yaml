# Sophia-H: momentum over the Hessian's diagonal, clipped. Needs a closure, which it calls once more
# every ten steps.
_target_: optzero.Optimizer
lr: 6e-4
weight_decay: 0.2
chain: [SophiaH, WeightDecay]
