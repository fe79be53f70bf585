seed: 2
steps: 2
optimizer:
  _target_: torch.optim.SGD
  lr: 0.5
