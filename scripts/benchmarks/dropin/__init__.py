"""Measures what `+optzero/keep@model.optimizer=PRESET` does to an ordinary Hydra app."""
