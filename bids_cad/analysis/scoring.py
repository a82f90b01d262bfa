"""The tasks that apply a saved model: one calibrates the new sites, and the others score a batch each."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.derivatives.group import VOXEL_SUFFIX
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.disk_array import split_rows
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import SELECTED
from bids_cad.evaluation.tasks import BASE_GB, Task
from bids_cad.inference.bundle import ModelBundle, read_model, read_model_and_norms
from bids_cad.inference.contributions import (
    combine_contributions,
    compute_feature_contributions,
    compute_region_contributions,
)
from bids_cad.inference.metadata import ModelMetadata
from bids_cad.normative.model import NormativeModel
from bids_cad.persistence.archive import read_content, write_archive
from bids_cad.persistence.normative import NORMS
from bids_cad.tasks.base import Outputs

CALIBRATION_TASK = "calibrate_sites"
SITE_TERMS = "site_terms"
# Each batch reads the model again, so it must take much longer than that.
IMAGE_BATCH_SIZE = 8
TABLE_BATCH_SIZE = 2500


@dataclass(frozen=True, repr=False)
class ScoringResult:
    """`outputs` and the tables have a row for each scored participant.

    `site_terms` and `norms` include the calibrated sites.
    """

    outputs: Outputs
    is_unusual: pd.Series
    contributions: pd.DataFrame
    site_terms: dict[str, Any]
    norms: NormativeModel | None


@dataclass(frozen=True, repr=False)
class ModelScoring:
    """Applies the saved `model` to `dataset`, which has the model's features and confounds.

    Attributes:
        scans: the derivatives of each row of `dataset`, or None if the model reads no image.
        prior_terms: the site terms of earlier calibrations.
        calibration_rows: the controls that calibrate new sites. No other row's label is read.
    """

    model: Path
    metadata: ModelMetadata
    dataset: Dataset
    scans: list[ScanFiles] | None
    prior_terms: dict[str, Any]
    calibration_rows: np.ndarray
    scored_rows: np.ndarray

    def build_tasks(self, work_directory: Path) -> dict[str, Task]:
        """Return the tasks, which pass the site terms and keep their maps in `work_directory`."""
        row_seconds, mem_gb = (0.001, BASE_GB) if self.scans is None else (1, BASE_GB + 1)
        calibrate = partial(self._calibrate_sites, work_directory)
        seconds = 1 + 0.1 * row_seconds * len(self.calibration_rows)
        return {CALIBRATION_TASK: Task(calibrate, seconds, mem_gb=mem_gb)} | {
            name: Task(
                partial(self._score_rows, rows, work_directory),
                1 + row_seconds * len(rows),
                CALIBRATION_TASK,
                mem_gb,
            )
            for name, rows in self._list_batches().items()
        }

    def collect_results(self, task_results: dict[str, Any]) -> ScoringResult:
        """Return the joined batches, from the result of each task."""
        batches, contributions = zip(*(task_results[name] for name in self._list_batches()), strict=True)
        outputs = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        return ScoringResult(
            outputs,
            pd.Series(outputs.pop("unusual"), self.scored_rows),
            pd.concat(contributions),
            *task_results[CALIBRATION_TASK],
        )

    def _list_batches(self) -> dict[str, np.ndarray]:
        """Return the rows of each scoring task by its name. There is at least one task."""
        batch_size = TABLE_BATCH_SIZE if self.scans is None else IMAGE_BATCH_SIZE
        batches = split_rows(max(len(self.scored_rows), 1), batch_size)
        return {f"score_{index}": self.scored_rows[batch] for index, batch in enumerate(batches)}

    @contextmanager
    def _load_rows(self, bundle: ModelBundle, rows: np.ndarray, work_directory: Path) -> Iterator[Dataset]:
        """Yield `rows` with the inputs of `bundle`. Maps are in `work_directory` until the context exits."""
        if bundle.brain_mask is None:
            yield self.dataset[rows]
            return
        # PyTorch takes seconds to import, and table models do not need it.
        from bids_cad.analysis import voxel_maps

        assert self.scans is not None
        with tempfile.TemporaryDirectory(dir=work_directory) as directory:
            stack = voxel_maps.create_map_stack(Path(directory), len(rows), bundle.brain_mask)
            voxel_maps.stack_maps([self.scans[row] for row in rows], stack, bundle.brain_mask)
            yield dataclasses.replace(self.dataset[rows], source=stack, rows=np.arange(len(rows)))

    def _calibrate_sites(self, work_directory: Path) -> tuple[dict[str, Any], NormativeModel | None]:
        """Return the terms of all calibrated sites, and the norms with those sites."""
        bundles, norms = read_model_and_norms(self.model)
        terms: dict[str, Any] = {}
        if norms:
            controls = self.dataset[self.calibration_rows]
            new_terms = norms.estimate_site_terms(controls.X, controls.confounds)
            terms[NORMS] = self.prior_terms.get(NORMS, {}) | new_terms
            norms = norms.add_sites(terms[NORMS])
        for name, bundle in bundles.items():
            prior_terms = self.prior_terms.get(name, [{}] * len(bundle.chunks))
            bundle.update_site_parameters(prior_terms)
            with self._load_rows(bundle, self.calibration_rows, work_directory) as controls:
                terms[name] = [
                    old | new for old, new in zip(prior_terms, bundle.calibrate(controls), strict=True)
                ]
        write_archive(work_directory / SITE_TERMS, SITE_TERMS, {}, terms)
        return terms, norms

    def _score_rows(self, rows: np.ndarray, work_directory: Path) -> tuple[Outputs, pd.DataFrame]:
        """Return the outputs of `rows`, as `ModelBundle.score` has them, and their contributions."""
        task = self.dataset.task
        bundles = read_model(self.model)
        terms = read_content(work_directory / SITE_TERMS, SITE_TERMS)
        outputs: Outputs = {}
        is_unusual = np.zeros(len(rows), bool)
        with ExitStack() as exit_stack:
            datasets = {
                name: exit_stack.enter_context(self._load_rows(bundle, rows, work_directory))
                for name, bundle in bundles.items()
            }
            for name, bundle in bundles.items():
                bundle.update_site_parameters(terms[name])
                outputs |= bundle.score(datasets[name])
                is_unusual |= outputs.pop("unusual")
            selected = task.combine_outputs(outputs, self.metadata.ensemble_weights)
            contributions = [
                self._explain_scores(bundle, datasets[name], task.compute_loadings(selected)).set_axis(rows)
                for name, bundle in bundles.items()
            ]
        outputs = {SELECTED: selected} | {name: outputs[name] for name in self.metadata.models}
        return outputs | {"unusual": is_unusual}, pd.concat(contributions, axis=1)

    def _explain_scores(self, bundle: ModelBundle, dataset: Dataset, loadings: np.ndarray) -> pd.DataFrame:
        """Return what each feature or region of `bundle` adds to the ensemble's linear predictor."""
        weights = self.metadata.ensemble_weights
        if not len(dataset):
            return pd.DataFrame()
        if bundle.brain_mask is None:
            names = self.metadata.feature_names
            by_model = compute_feature_contributions(bundle, dataset, loadings)
        else:
            from bids_cad.analysis.voxel_maps import load_map_atlas

            atlas, region_names = load_map_atlas()
            labels, regions = np.unique(
                np.broadcast_to(atlas, bundle.brain_mask.shape)[bundle.brain_mask], return_inverse=True
            )
            names = [region_names[label] + VOXEL_SUFFIX for label in labels]
            by_model = compute_region_contributions(bundle, dataset, loadings, regions, weights)
        if not by_model:
            return pd.DataFrame(index=range(len(dataset)))
        return pd.DataFrame(combine_contributions(by_model, weights), columns=names)
