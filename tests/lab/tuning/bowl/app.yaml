seed: 0
size: 1
faults: {}  # By the run's number.
model:
  optimizer:
    _target_: torch.optim.AdamW
    _partial_: true
    lr: 1e-3
