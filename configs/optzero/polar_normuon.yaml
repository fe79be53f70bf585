# NorMuon made cheaper: four steps of Polar Express, and shorter momenta, which suit short runs.
_target_: optzero.Optimizer
lr: 1e-2
weight_decay: 0.01
momentum: 0.85
betas: [0.8, 0.95]
chain: [Split, WeightDecay]
nodes:
  Split: {match: {role: hidden}, then: [NAG, Orthogonalize, NorMuon], otherwise: Adam}
  Orthogonalize: {method: polar_express, steps: 4, scale: match_rms_adamw}
