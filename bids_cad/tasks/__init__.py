"""What is predicted: two classes, several, or a number. All that differs between them is in one object."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bids_cad.tasks.base import PredictionTask
from bids_cad.tasks.classes import BINARY, BinaryTask, MulticlassTask
from bids_cad.tasks.regression import RegressionTask

TASK_TYPES = {task_type.name: task_type for task_type in (BinaryTask, MulticlassTask, RegressionTask)}

__all__ = ["BINARY", "MulticlassTask", "PredictionTask", "RegressionTask", "decode_task", "encode_task"]


def encode_task(task: Any) -> dict[str, Any]:
    """Return `task` as JSON types. The keys are a stored format, of settings.json and of a saved model."""
    return {"name": task.name, **dataclasses.asdict(task)}


def decode_task(state: Mapping[str, Any]) -> PredictionTask:
    """Return the task for which `encode_task` returned `state`."""
    return TASK_TYPES[state["name"]](**{key: value for key, value in state.items() if key != "name"})
