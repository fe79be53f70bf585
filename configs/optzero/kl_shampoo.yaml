# KL-Shampoo (Lin et al., 2025): Shampoo that needs no grafting, with less state than SOAP.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.01
chain: [KLShampoo, WeightDecay]
nodes:
  KLShampoo: {init_factor: null}  # A fixed start takes a hundred steps to forget.
