# @package _global_
# Who reaches tuned AdamW's final loss first? Each optimizer gets the same learning rates and seeds.
# Name a text with task.path=FILE. For a first look, add seed=0.
defaults:
  - override /task: text

threads: 1
warmup: 30
hydra:
  sweeper:
    params:
      optimizer: adamw,schedule_free_adamw,soap,kl_shampoo,muon,polar_normuon
      optimizer.lr: 1.25e-3,2.5e-3,5e-3,1e-2,2e-2
      seed: 0,1,2
