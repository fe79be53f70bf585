"""Pure tensor functions: they know nothing of nodes, state or parameters."""
