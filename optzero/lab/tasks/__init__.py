"""Problems to optimize, with nothing to download.

A task is an `nn.Module` that holds a model and its data, and has these methods:

- `batch(step)` returns the tuple of tensors for that step, samples first. It may use the global
  random generators, which are seeded for each step. A full-batch task leaves it out.
- `forward(*batch)` returns the loss, or a vector of residuals whose loss is `sum(r**2)`.
- `evaluate()` returns the validation metrics by name.
"""
