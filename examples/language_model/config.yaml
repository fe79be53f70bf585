seed: 0
steps: 300
batch_size: 16
context: 64
width: 64

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-2
  betas: [0.9, 0.95]
  weight_decay: 0.01
