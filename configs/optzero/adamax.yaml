# Adam under the infinity norm. The defaults and the trajectory of torch.optim.Adamax.
_target_: optzero.Optimizer
lr: 2e-3
weight_decay: 0.0
chain: [WeightDecay, Adamax]
