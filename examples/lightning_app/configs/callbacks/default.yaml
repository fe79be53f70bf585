checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: val/loss

# Only `optzero report` and the tuner need this one.
record:
  _target_: optzero.lightning.RecordRun
  metric: val/loss
