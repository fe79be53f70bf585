# Curve fitting and other nonlinear least squares. The closure returns the residuals r, without
# calling backward, and the loss is sum(r**2). It is not meant for minibatches.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, GaussNewton, LevenbergMarquardt]
