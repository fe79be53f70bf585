# Adagrad. The defaults and the trajectory of torch.optim.Adagrad.
_target_: optzero.Optimizer
lr: 1e-2
weight_decay: 0.0
chain: [WeightDecay, Adagrad]
