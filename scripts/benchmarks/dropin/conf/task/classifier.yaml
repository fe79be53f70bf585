# @package _global_
# A wide MLP learns the labels that another network draws.
kept_out: true
steps: 200
batch_size: 256
lr: {adamw: 0.015625, adamw_low: 0.0015625, sgd: 0.5}
data:
  _target_: scripts.benchmarks.dropin.data.classes
  features: 24
  count: 10
  sharpness: 8
  held: 4096
model:
  net:
    _target_: scripts.benchmarks.dropin.nets.mlp
    features: ${data.features}
    width: 192
    layers: 2
    outputs: ${data.count}
