# Steps sized by the steps before them. The defaults and the trajectory of torch.optim.Adadelta.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [WeightDecay, Adadelta]
