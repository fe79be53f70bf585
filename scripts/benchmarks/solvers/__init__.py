"""The classical solvers against their peers. Run `python -m scripts.benchmarks.solvers.NAME`."""
