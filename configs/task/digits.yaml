# @package _global_
task:
  _target_: optzero.lab.tasks.digits.Digits
  width: 64
  hidden_layers: 2
  batch_size: 128
steps: 400
eval_every: 10
metric: accuracy
