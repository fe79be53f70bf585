# AdamW that moves a weight only where its step agrees with the gradient (Liang et al., 2024).
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.01
chain: [Adam, Cautious, WeightDecay]
nodes:
  Cautious: {normalize: true}
