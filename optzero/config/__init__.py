"""The config language: from files and Python values to a validated blueprint."""
