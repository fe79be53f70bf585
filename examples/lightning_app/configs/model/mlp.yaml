_target_: classifier.Classifier

net:
  _target_: classifier.MLP
  sizes: [64, 128, 128, 10]

optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 1e-3

scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  _partial_: true
  T_max: ${trainer.max_epochs}
