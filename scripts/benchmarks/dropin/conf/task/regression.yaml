# @package _global_
# An MLP fits the noisy outputs of another network.
kept_out: false
steps: 400
batch_size: 128
lr: {adamw: 0.03125, adamw_low: 0.003125, sgd: 2.0}
data:
  _target_: scripts.benchmarks.dropin.data.regression
  features: 32
  outputs: 16
  noise: 0.1
  held: 2048
model:
  loss: {_target_: torch.nn.MSELoss}
  net:
    _target_: scripts.benchmarks.dropin.nets.mlp
    features: ${data.features}
    width: 96
    layers: 3
    outputs: ${data.outputs}
