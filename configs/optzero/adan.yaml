# Adan: Adam with Nesterov momentum made from differences of gradients, and decoupled decay.
_target_: optzero.Optimizer
lr: 5e-3
weight_decay: 0.02
chain: [Adan, WeightDecay]
