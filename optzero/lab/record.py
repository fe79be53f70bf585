"""`optzero.record`. Hydra is imported only when it is called, so `import optzero` needs none."""

from typing import SupportsFloat


def record(
    step: int,
    value: SupportsFloat,
    *,
    metric: str | None = None,
    maximize: bool | None = None,
    all_ranks: bool = False,
) -> None:
    """Adds a point to the curve of the running Hydra job, for `optzero report` and the tuner.

    `value` is a validation loss, unless `metric` or `maximize` says otherwise. If the run is
    diverging, or the tuner finds it hopeless, this raises an exception that ends the job cleanly.
    The first metric recorded is the one that counts. Others, given after it at the same step, are
    kept for `optzero report --metric`.

    A run of several processes is ended only with `all_ranks`, which promises that every rank makes
    this call. They then all follow rank 0.
    """
    from optzero.lab.hydra_app.recording import add_point

    add_point(step, value, metric, maximize, all_ranks)
