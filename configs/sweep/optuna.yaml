# @package _global_
# Searches every numeric setting of the chain. Narrow it with 'search=[lr,Adam.*]'.
defaults:
  - override /hydra/sweeper: optuna

search: ["*"]
hydra:
  sweeper:
    n_trials: 30
    n_jobs: 1
