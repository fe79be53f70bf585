# The whole Hessian in an exact trust region: the most robust choice for a smooth, full-batch loss
# of up to a few thousand variables. It needs a closure, and is not meant for minibatches.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, Newton, LevenbergMarquardt]
nodes:
  LevenbergMarquardt: {radius: 1.0}
