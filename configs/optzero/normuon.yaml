# NorMuon (Li et al., 2025) for hidden matrices, scaled so that AdamW's lr suits it, and AdamW for
# embeddings, the head and vectors.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.01
momentum: 0.95
betas: [0.9, 0.95]
chain: [Split, WeightDecay]
nodes:
  Split: {match: {role: hidden}, then: [NAG, Orthogonalize, NorMuon], otherwise: Adam}
  Orthogonalize: {scale: match_rms_adamw}
