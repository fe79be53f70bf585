# Steps by the sign of a momentum, with half of Adam's state (Chen et al., 2023). It wants a
# smaller lr than AdamW and a larger weight_decay, each by 3 to 10 times.
_target_: optzero.Optimizer
lr: 3e-4
weight_decay: 0.0
chain: [Lion, WeightDecay]
