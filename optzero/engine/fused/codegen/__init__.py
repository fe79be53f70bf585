"""What the kernels of all devices are written from: lines of formulas, and a table of addresses."""
