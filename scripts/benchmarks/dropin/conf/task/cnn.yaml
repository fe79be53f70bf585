# @package _global_
# Three convolutions with batch norm classify shifted, noisy digits.
kept_out: false
steps: 250
batch_size: 64
lr: {adamw: 0.03125, adamw_low: 0.003125, sgd: 0.0625}
data:
  _target_: scripts.benchmarks.dropin.data.digits
  size: 9
  noise: 0.5
  held: 1024
model:
  net:
    _target_: scripts.benchmarks.dropin.nets.cnn
    width: 12
    classes: 10
