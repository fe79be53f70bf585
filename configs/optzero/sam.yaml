# AdamW on sharpness-aware gradients, which seek flat minima. Needs a closure, and calls it twice.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.01
chain: [SAM, Adam, WeightDecay]
