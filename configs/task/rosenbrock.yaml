# @package _global_
task:
  _target_: optzero.lab.tasks.functions.Rosenbrock
  dimensions: 2
steps: 200
eval_every: 1
