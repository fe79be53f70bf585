# A repo that writes its optimizer into the model's config, as a factory.
model:
  _target_: tests.hosts.apps.lit.Regressor
  optimizer:
    _target_: torch.optim.AdamW
    _partial_: true
    lr: 3e-3
    betas: [0.9, 0.95]
    eps: 1e-6
    weight_decay: 0.1
    fused: true
  scheduler: null

trainer:
  max_epochs: 2

callbacks: {}
