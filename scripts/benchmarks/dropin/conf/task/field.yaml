# @package _global_
# A neural field fits a photograph.
kept_out: true
steps: 400
batch_size: 256
lr: {adamw: 0.03125, adamw_low: 0.003125, sgd: 2.0}
data:
  _target_: scripts.benchmarks.dropin.data.photograph
  held: 4096
model:
  loss: {_target_: torch.nn.MSELoss}
  net:
    _target_: scripts.benchmarks.dropin.nets.Field
    width: 64
    frequency: 10
