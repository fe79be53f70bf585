# Limited-memory BFGS with a strong Wolfe line search: the first choice for a smooth, full-batch
# loss of any size. It needs a closure, and is not meant for minibatches.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, LBFGS, StrongWolfe]
