# @package _global_
task:
  _target_: optzero.lab.tasks.pinn.Poisson
  width: 20
  hidden_layers: 2
  points: 512
  points_per_edge: 32
steps: 2000
eval_every: 50
metric: error
