# Adam, with weight decay as a penalty on the loss. The defaults and the trajectory of
# torch.optim.Adam.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.0
chain: [WeightDecay, Adam]
