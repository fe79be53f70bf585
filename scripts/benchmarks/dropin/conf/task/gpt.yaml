# @package _global_
# A GPT of width 32 predicts characters.
kept_out: false
steps: 200
batch_size: 16
lr: {adamw: 0.015625, adamw_low: 0.0015625, sgd: 0.25}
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
    width: 32
    layers: 2
