# Shampoo as it is used at scale (Anil et al., 2020; Shi et al., 2023): each block of a matrix
# takes Shampoo's direction and the length of Adam's step, so Adam's learning rates carry over.
_target_: optzero.Optimizer
lr: 3e-3
weight_decay: 0.0
chain: [MatrixBlocks, WeightDecay]
nodes:
  MatrixBlocks: {block_size: 512, modules: Graft}
  Graft: {direction: Shampoo, magnitude: Adam}
  Shampoo: {beta: 0.99, reg: 1e-8, inner: EMA}
