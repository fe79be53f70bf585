"""`Spec`, a validated config, and `Modular`, the optimizer that it makes."""
