# SOAP (Vyas et al., 2024): Adam in Shampoo's eigenbasis, with its authors' defaults.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.01
chain: [SOAP, WeightDecay]
