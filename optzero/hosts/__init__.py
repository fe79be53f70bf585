"""All that knows a program which drives the optimizer, such as Lightning or DeepSpeed."""
