# One-sided SOAP for every matrix, then a rough orthogonalisation of the hidden ones.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.01
betas: [0.9, 0.99]
chain: [SOAP, Split, WeightDecay]
nodes:
  SOAP: {one_sided: true, shampoo_beta: 0.95}
  Split: {match: {role: hidden}, then: Orthogonalize}
  Orthogonalize: {steps: 3, scale: match_rms_adamw}
