# rosenbrock: loss 18.63
# with schedule=linear warmup=1
_target_: optzero.Optimizer
lr: 0.01
weight_decay: 0.0
chain: [WeightDecay, Adam]
betas: null
eps: null
momentum: null
# Written by `optzero report`, whose next run replaces this file.
