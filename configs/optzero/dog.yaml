# DoG (Ivgi et al., 2023): SGD whose step size is the furthest distance from the start, over the root
# of the sum of the gradients' squared norms. Leave lr at 1.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [WeightDecay, DoG]
