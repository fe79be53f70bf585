"""Tasks, the training loop behind `optzero run`, and the reports of `optzero report`."""
