# @package _global_
# The same GPT at twice the width.
kept_out: false
steps: 200
batch_size: 16
lr: {adamw: 0.0078125, adamw_low: 0.00078125, sgd: 0.25}
data:
  _target_: scripts.benchmarks.dropin.data.characters
  path: ${text}
  context: 16
  held: 128
model:
  net:
    _target_: scripts.benchmarks.dropin.nets.GPT
    symbols: 65
    context: ${data.context}
    width: 64
    layers: 2
