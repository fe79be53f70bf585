# @package _global_
# Three optimizers, each at its preset's learning rate and at three times that.
defaults:
  - override /task: digits

threads: 1
hydra:
  sweeper:
    params:
      optimizer: adamw,rprop,shampoo
      lr_scale: 1,3
      seed: 0,1,2
