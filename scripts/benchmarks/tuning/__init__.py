"""Measures the tuner against a grid and against TPE, on the tasks of the drop-in."""
