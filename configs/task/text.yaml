# @package _global_
task:
  _target_: optzero.lab.tasks.text.Text
  path: null  # the documentation topics that ship with Python
  encoding: null  # UTF-8, or UTF-16 with a byte-order mark
  layers: 2
  width: 96
  heads: 4
  context: 64
  batch_size: 20
  eval_windows: 128
steps: 600
eval_every: 25
