# SOAP that needs no schedule. Call opt.eval() before you evaluate or save the model, and
# opt.train() to go on. The first beta stays small: `momentum` (0.9) does most of its work.
_target_: optzero.Optimizer
lr: 1e-2
weight_decay: 0.01
betas: [0.3, 0.99]
chain: [ScheduleFree]
nodes:
  ScheduleFree: {inner: [SOAP, WeightDecay]}
  SOAP: {shampoo_beta: 0.95}
