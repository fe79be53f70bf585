"""Turns the state dict that torch writes into a checkpoint of optzero."""

import json
from typing import Any

from optzero.checkpoint.header import Progress, coded, header
from optzero.checkpoint.target import Target
from optzero.engine.state import floats
from optzero.hosts.wrappers import saver_names_parameters
from optzero.model.groups import KEY, SCHEDULED_LR, note_of


def with_header(saved: dict[str, Any], target: Target, progress: Progress) -> dict[str, Any]:
    """Completes `saved` in place: the header goes into its first group."""
    if all(map(floats.has_float64, {param.device for param in target.params})):
        saved["state"] = {key: floats.as_saved(own) for key, own in saved["state"].items()}
    if saver_names_parameters():
        for group in saved["param_groups"]:
            group.pop("param_names", None)
    for group in saved["param_groups"]:
        group.pop(SCHEDULED_LR, None)
    head = header(target, progress)
    if in_8_bits := [index for index, is_coded in coded(saved).items() if is_coded]:
        head["coded"] = in_8_bits
    first = saved["param_groups"][0]
    first[KEY] = json.dumps(note_of(first) | {"checkpoint": head})
    return saved
