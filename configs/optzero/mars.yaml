# MARS: AdamW on a gradient corrected by its last change, which lowers the momentum's variance.
# If you change the first of the betas, give nodes.MARSCorrection.beta the same value.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.01
betas: [0.95, 0.99]
chain: [MARSCorrection, Adam, WeightDecay]
