_target_: lightning.Trainer
default_root_dir: ${hydra:runtime.output_dir}
max_epochs: 10
accelerator: cpu
logger: false
