# @package _global_
# An LSTM predicts characters.
kept_out: false
steps: 250
batch_size: 16
lr: {adamw: 0.0625, adamw_low: 0.00625, sgd: 2.0}
data:
  _target_: scripts.benchmarks.dropin.data.characters
  path: ${text}
  context: 16
  held: 128
model:
  net:
    _target_: scripts.benchmarks.dropin.nets.Recurrent
    symbols: 65
    width: 64
