"""From a config and parameters to an optimizer."""
