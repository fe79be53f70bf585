seed: 1
steps: 1
optimizer:
  _target_: torch.optim.SGD
  lr: 0.5
