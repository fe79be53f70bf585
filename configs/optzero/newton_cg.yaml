# Newton's method with no matrix, in a trust region: for a smooth, full-batch loss of any size.
# It needs a closure, and is not meant for minibatches. Its solver's settings are TrustCG's.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, NewtonCG, TrustCG]
