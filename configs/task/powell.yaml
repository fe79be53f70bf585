# @package _global_
task:
  _target_: optzero.lab.tasks.functions.Powell
steps: 200
eval_every: 1
