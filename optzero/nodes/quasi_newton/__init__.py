"""Methods that learn curvature from how the gradient changes along their steps."""
