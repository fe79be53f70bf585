"""What a node is, and the engine that runs a chain of them."""
