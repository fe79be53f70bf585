# Adam with decoupled weight decay. The defaults and the trajectory of torch.optim.AdamW.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.01
chain: [Adam, WeightDecay]
