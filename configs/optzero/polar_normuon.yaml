# NorMuon made cheaper: four steps of Polar Express, and a shorter momentum, which suits short runs.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.01
betas: [0.9, 0.95]
chain: [Split, WeightDecay]
nodes:
  Split: {match: {role: hidden}, then: [NAG, Orthogonalize, NorMuon], otherwise: Adam}
  Orthogonalize: {method: polar_express, steps: 4, scale: match_rms_adamw}
