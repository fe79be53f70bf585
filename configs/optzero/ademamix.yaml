# AdEMAMix: AdamW with a second, very slow momentum, which pays off over tens of thousands of steps.
# For such a run, set nodes.AdEMAMix.warmup_steps to its length.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.01
chain: [AdEMAMix, WeightDecay]
