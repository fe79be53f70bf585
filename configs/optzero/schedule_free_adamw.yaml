# AdamW that needs no schedule, and so no length of run. Call opt.eval() before you evaluate or save
# the model, and opt.train() to go on. The first beta stays 0: `momentum` (0.9) takes its place.
_target_: optzero.Optimizer
lr: 2.5e-3
weight_decay: 0.0
betas: [0.0, 0.999]
chain: [ScheduleFree]
nodes:
  ScheduleFree: {inner: [Adam, WeightDecay]}
