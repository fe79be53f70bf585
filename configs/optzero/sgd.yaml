# The defaults and the trajectory of torch.optim.SGD: a baseline to tune, which needs a larger lr
# and momentum (try 0.1 and 0.9) to train a network. For Nesterov's, put NAG in HeavyBall's place.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.0
momentum: 0.0
chain: [WeightDecay, HeavyBall]
