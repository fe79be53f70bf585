# A repo whose optimizer is a config group, and is instantiated with its parameters.
defaults:
  - model/optimizer: adamw
  - _self_
