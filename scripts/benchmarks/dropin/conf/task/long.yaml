# @package _global_
# An MLP predicts characters for 3,000 steps, with weight decay.
kept_out: false
steps: 3000
batch_size: 64
lr: {adamw: 0.03125, adamw_low: 0.003125, sgd: 0.25}
weight_decay: {adamw: 0.1, sgd: 1e-4}
data:
  _target_: scripts.benchmarks.dropin.data.last_character
  path: ${text}
  context: 6
  held: 4096
model:
  net:
    _target_: scripts.benchmarks.dropin.nets.window_mlp
    symbols: 65
    context: ${data.context}
    embedding: 12
    width: 64
