# Shampoo (Gupta et al., 2018) with momentum.
_target_: optzero.Optimizer
lr: 0.1
weight_decay: 0.0
chain: [Shampoo, WeightDecay]
nodes:
  Shampoo: {inner: EMA, reg: 1e-4}
