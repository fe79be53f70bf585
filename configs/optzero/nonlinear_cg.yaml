# Nonlinear conjugate gradients, for smooth, full-batch losses where the history of L-BFGS would not
# fit: it keeps two vectors. It needs a closure, and is not meant for minibatches.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, HagerZhang, StrongWolfe]
nodes:
  StrongWolfe: {c2: 0.1, initial: quadratic}
