_target_: torch.optim.AdamW
lr: 3e-3
betas: [0.9, 0.95]
eps: 1e-6
weight_decay: 0.1
amsgrad: false
foreach: null
