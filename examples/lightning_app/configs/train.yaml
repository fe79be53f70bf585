defaults:
  - data: digits
  - model: mlp
  - callbacks: default
  - trainer: default
  - _self_

seed: 0
