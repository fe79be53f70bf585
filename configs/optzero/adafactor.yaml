# Adafactor: steps in proportion to the weights, with almost no state.
# The defaults and the trajectory of torch.optim.Adafactor.
_target_: optzero.Optimizer
lr: 1e-2
weight_decay: 0.0
chain: [Adafactor]
nodes:
  Adafactor: {factored: last_axes}
