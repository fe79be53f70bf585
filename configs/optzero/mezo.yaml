# MeZO: SGD from the loss alone. It is for fine-tuning where a backward pass is impossible or too
# large, not for training from scratch: it needs far more steps. Needs a closure.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.0
chain: [MeZO, WeightDecay]
