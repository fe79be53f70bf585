# Adam with Nesterov momentum. The defaults and the trajectory of torch.optim.NAdam.
# Its decay is a penalty on the loss: put WeightDecay last to decouple it.
_target_: optzero.Optimizer
lr: 2e-3
weight_decay: 0.0
chain: [WeightDecay, NAdam]
