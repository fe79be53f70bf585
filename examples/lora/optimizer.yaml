preset: adamw
lr: 1e-3
weight_decay: 0
total_steps: auto # The Trainer supplies it.
schedules:
  lr: {warmup: 0.1, decay: linear}
groups:
  # LoRA+ (Hayou et al., 2024): the factor that starts at zero gets a higher rate.
  - {match: {name: "*lora_B*"}, lr_scale: 16}
