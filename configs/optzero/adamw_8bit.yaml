# AdamW with its averages in one byte an entry. 16-bit weights are rounded stochastically.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.01
state_dtype: int8
chain: [Adam, WeightDecay]
