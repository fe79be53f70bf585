# Prodigy: AdamW that finds its own step size. Leave lr at 1; a schedule on it still helps.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [Prodigy]
nodes:
  Prodigy: {then: [WeightDecay]}
