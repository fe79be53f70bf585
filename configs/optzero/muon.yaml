# Muon (Jordan et al., 2024) for hidden matrices, with the defaults of torch.optim.Muon, and AdamW
# for embeddings, the head and vectors. These defaults suit long runs: short ones do better at an lr
# near 0.02, or with nodes.Orthogonalize.scale: match_rms_adamw and the lr that suits AdamW.
_target_: optzero.Optimizer
lr: 1e-3
weight_decay: 0.1
momentum: 0.95
betas: [0.9, 0.95]
chain: [Split, WeightDecay]
nodes:
  Split: {match: {role: hidden}, then: [NAG, Orthogonalize], otherwise: Adam}
