"""What a node is: its kinds, fields, slots and state, and the objective that it may read."""
