# Divides the gradient by its recent size. The defaults and the trajectory of torch.optim.RMSprop.
_target_: optzero.Optimizer
lr: 1e-2
weight_decay: 0.0
momentum: 0.0
chain: [WeightDecay, RMSprop, HeavyBall]
