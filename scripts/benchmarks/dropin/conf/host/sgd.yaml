# @package model.optimizer
_target_: torch.optim.SGD
_partial_: true
lr: ${lr.sgd}
momentum: 0.9
weight_decay: ${weight_decay.sgd}
