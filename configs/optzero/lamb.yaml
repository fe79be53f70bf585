# LAMB, for very large batches: each tensor moves along AdamW's direction by lr times its own norm.
_target_: optzero.Optimizer
lr: 1e-2
weight_decay: 0.01
eps: 1e-6
chain: [Adam, WeightDecay, TrustRatio]
