# app: value 0.0000 ± 0.0000
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
momentum: 0.0
chain: [WeightDecay, HeavyBall]
unknown_keys: warn
betas: null
eps: null
# Written by `optzero report`, whose next run replaces this file.
