# @package model.optimizer
_target_: torch.optim.AdamW
_partial_: true
lr: ${lr.adamw_low}
weight_decay: ${weight_decay.adamw}
