# A step size per weight, adapted from signs alone: for full batches, not for minibatches. The
# defaults and the trajectory of torch.optim.Rprop, whose lr is alpha here.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [WeightDecay, Rprop]
nodes:
  Rprop: {alpha: 0.01, backtrack: false}
