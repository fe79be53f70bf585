# Adam with a built-in warmup. The defaults and the trajectory of torch.optim.RAdam.
# Its decay is a penalty on the loss: put WeightDecay last to decouple it.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.0
chain: [WeightDecay, RAdam]
