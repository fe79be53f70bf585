# Muon (Jordan et al., 2024) for hidden matrices, and AdamW for embeddings, the head and vectors.
# The two share lr, so Muon's step is scaled to AdamW's size (Liu et al., 2025): this is
# torch.optim.Muon(lr=3e-3, adjust_lr_fn="match_rms_adamw"). Its own defaults learn far more slowly.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.1
momentum: 0.95
betas: [0.9, 0.95]
chain: [Split, WeightDecay]
nodes:
  Split: {match: {role: hidden}, then: [NAG, Orthogonalize], otherwise: Adam}
  Orthogonalize: {scale: match_rms_adamw}
