"""Nodes that take their curvature from the objective's own derivatives."""
