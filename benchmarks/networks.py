"""Compare the default CNN with `voxel-linear`, and with the published network, on the same folds.

Usage: python benchmarks/networks.py BIDS_DIR OUTPUT_DIR RESULTS.tsv [options] [options of the group level]

OUTPUT_DIR has the processed scans of BIDS_DIR. The published network gets the same harmonized maps, in the
t-mask that `voxel-linear` chose, and a quarter of each training set for early stopping. Each seed is added to
RESULTS.tsv when it finishes, so an interrupted run resumes.
"""

import argparse
import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from cohort_options import build_cohort
from draws import run_missing_draws
from scipy.special import expit

from bids_cad.analysis import voxel_maps
from bids_cad.classifiers.calibration import Calibration
from bids_cad.classifiers.published import PublishedCnn
from bids_cad.config import IMAGE_MODELS
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.folds import pool_predictions, run_fold
from bids_cad.evaluation.options import TrainingOptions
from bids_cad.evaluation.preprocessing import VoxelPreprocessor
from bids_cad.evaluation.scoring import score_models
from bids_cad.evaluation.training import VoxelOptions
from bids_cad.splitting import OUTER_FOLDS, StratifiedSplitter, make_splitter

VALIDATION_FOLDS = 4


def predict_with_published_network(
    dataset: Dataset, is_test: np.ndarray, threshold: float, options: TrainingOptions, voxels: VoxelOptions
) -> np.ndarray:
    """Return the probabilities of the rows `is_test`, calibrated on the validation set."""
    training = dataset[~is_test]
    splitter = StratifiedSplitter(VALIDATION_FOLDS, options.random_state, "site")
    train, validation = next(splitter.split(training.confounds, training.y, training.groups))
    preprocessor = VoxelPreprocessor(options.harmonization)
    with tempfile.TemporaryDirectory() as directory:
        x = preprocessor.fit_transform(training, Path(directory, "voxels"), voxels.device)
        network = PublishedCnn(
            voxels.brain_mask, preprocessor.build_t_mask(threshold), options.random_state, voxels.device
        ).fit(x, training.y, train, validation)
        scores = network.decision_function(x[validation])
    calibration = Calibration.fit(scores, training.y[validation], np.ones(len(validation)))
    test = dataset[is_test]
    return expit(
        calibration.transform(network.decision_function(preprocessor.transform(test.X, test.confounds)))
    )


def score_image_models(
    dataset: Dataset, options: TrainingOptions, voxels: VoxelOptions, with_published: bool = False
) -> pd.DataFrame:
    """Return the scores of the image models in one nested cross-validation, seeded by `options`."""
    folds = make_splitter("outer", options.random_state).assign_folds(
        dataset.confounds, dataset.y, dataset.groups
    )
    results = [
        result for fold in range(OUTER_FOLDS) for result in run_fold(dataset, folds, fold, options, voxels)
    ]
    outputs = pool_predictions(options.models, results, len(folds)).outputs
    for result in results:
        if with_published and result.model == "voxel-linear":
            outputs.setdefault("published", np.empty(len(folds)))[result.rows] = (
                predict_with_published_network(
                    dataset, folds == result.fold, result.hyperparameter, options, voxels
                )
            )
    scores = score_models(dataset.build_scorer(), outputs)
    return scores[["model", "auc", "auc_deconfounded", "effective_n", "verdict"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("bids_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--published-seeds", type=int, default=5, help="how many also train that network")
    parser.add_argument("--device", default="cpu")
    arguments, group_options = parser.parse_known_args()
    cohort, config = build_cohort(
        arguments.bids_directory, arguments.output_directory, [*group_options, "--models", *IMAGE_MODELS]
    )
    voxels = VoxelOptions(voxel_maps.build_voxel_mask(), arguments.device)
    with tempfile.TemporaryDirectory() as directory:
        stack = voxel_maps.create_map_stack(Path(directory), len(cohort.files))
        voxel_maps.stack_maps(cohort.files, stack)
        dataset = Dataset.from_array(stack, cohort.confounds, cohort.groups, cohort.labels)
        draws = {
            (seed,): partial(
                score_image_models,
                dataset,
                dataclasses.replace(config.training_options, random_state=seed),
                voxels,
                seed < arguments.published_seeds,
            )
            for seed in range(arguments.seeds)
        }
        results = run_missing_draws(draws, ["seed"], arguments.results, 1)
    aucs = results.pivot(index="seed", columns="model", values="auc_deconfounded")
    print(pd.concat([aucs, aucs.agg(["mean", "std"])]).round(3).to_string())


if __name__ == "__main__":
    main()
