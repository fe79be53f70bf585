# @package _global_
task:
  _target_: optzero.lab.tasks.functions.Beale
steps: 200
eval_every: 1
