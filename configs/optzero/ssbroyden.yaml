# The self-scaled Broyden method, for high accuracy on physics-informed networks and other
# ill-conditioned, full-batch losses of up to a few thousand variables. Use float64 and a closure.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, SSBroyden, StrongWolfe]
