"""Preconditioners: Adagrad, and the methods that see a weight as a matrix."""
