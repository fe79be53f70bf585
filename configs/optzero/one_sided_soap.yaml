# SOAP that rotates only the shorter side of each matrix: a fraction of the time and the memory.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.01
betas: [0.9, 0.99]
chain: [SOAP, WeightDecay]
nodes:
  SOAP: {one_sided: true, shampoo_beta: 0.95}
