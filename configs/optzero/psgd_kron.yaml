# PSGD Kron (Li, 2018): momentum, whitened by fitted Kronecker factors. Its steps have entries of
# size 1, so it wants about a third of Adam's lr.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.0
chain: [EMA, PSGDKron, WeightDecay]
nodes:
  EMA: {debiased: true}
