lr: 0.03
weight_decay: 0.01
chain: [ClipNorm, Yogi, Cautious, WeightDecay]
nodes:
  ClipNorm: {max_norm: 1.0}
  Yogi: {beta2: 0.99}
