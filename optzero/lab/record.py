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

    Outside a search it only records. In a search that finds the run hopeless, it raises an
    exception that the app should let pass, and the job then ends normally.

    Args:
        step: The steps taken since the start of the run.
        value: A validation loss, unless `metric` or `maximize` says otherwise.
        metric: The value's name. The first metric recorded ranks the run. Others, given after it
            at the same step, are kept for `optzero report --metric`.
        maximize: Whether a higher value is better. By default the last word of `metric` tells.
        all_ranks: Promises that every process makes this call, so that a search can end them all.

    Examples:
        >>> def validate(step, model, inputs, labels):  # Called under `@hydra.main`.
        ...     accuracy = (model(inputs).argmax(1) == labels).float().mean()
        ...     optzero.record(step, accuracy, metric="accuracy")
    """
    from optzero.lab.hydra_app.recording import add_point

    add_point(step, value, metric, maximize, all_ranks)
