"""Finds the model that owns some parameters, and what each of them is to it."""
