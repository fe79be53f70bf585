# GaLore (Zhao et al., 2024), to save memory: Adam in a low-rank subspace of each hidden matrix,
# and whole for embeddings, the head and vectors.
_target_: optzero.Optimizer
lr: 1e-2
weight_decay: 0.0
chain: [Split, WeightDecay]
nodes:
  Split: {match: {role: hidden}, then: [GaLore, StepSize], otherwise: Adam}
  GaLore: {rank: 128, modules: Adam}
  StepSize: {step_size: 0.25}
