"""Searches that step as far as a model of the loss can be trusted, over any curvature."""
