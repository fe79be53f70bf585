defaults:
  - _self_
  - task: gpt
  - host: adamw

seed: 0
text: ???  # The path of Tiny Shakespeare, for the tasks that read it.
evals: 10
weight_decay: {adamw: 0.01, sgd: 0.0}
model:
  loss: {_target_: torch.nn.CrossEntropyLoss}
