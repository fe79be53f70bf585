"""The checkpoint format, and how a saved run is fitted to an optimizer."""
