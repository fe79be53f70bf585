"""Runs consecutive pointwise nodes in one pass over memory. `stage.py` has the step itself."""
