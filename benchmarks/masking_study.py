"""Run the main configurations of the t-masking study, with warps of several stiffnesses.

Usage: python benchmarks/masking_study.py BIDS_DIR OUTPUT_DIR RESULTS.tsv [options] [group options]

OUTPUT_DIR has the processed scans of BIDS_DIR. The cohort, the splits and the trainings are those of
`--study t-masking`, without its perturbed and random masks. Each training is added to RESULTS.tsv when it
finishes, so an interrupted run resumes.
"""

import argparse
import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from cohort_options import build_cohort
from draws import run_missing_draws

from bids_cad.studies.masking import linear, tables
from bids_cad.studies.masking.images import WARP_SIGMA_MM, StudyImages
from bids_cad.studies.masking.networks import MASKED, NORMALIZED, RAW, train_network
from bids_cad.studies.masking.split import Split
from bids_cad.studies.masking.study import MaskingStudy

CONFIGURATIONS = (linear.PERCEPTRON, MASKED, RAW, NORMALIZED)
KEY_NAMES = ["warp_sigma_mm", "configuration", "permutation", "threshold"]


def train_model(images: StudyImages, split: Split, name: str, threshold: float, device: str) -> pd.DataFrame:
    """Return the row of trainings.tsv for the configuration `name`."""
    if name == linear.PERCEPTRON:
        return pd.DataFrame(linear.train_perceptrons(images, split, (threshold,))).assign(
            train_loss=math.nan, validation_loss=math.nan
        )
    return pd.DataFrame([train_network(images, split, name, threshold, device)[0]])


def subsample_training_set(split: Split, size: int | None) -> Split:
    """Return `split` with a random `size` of its training rows, half of them cases. None keeps all."""
    if size is None:
        return split
    rows = np.random.default_rng(split.seed).permutation(split.train)
    is_case = split.labels[rows]
    return replace(split, train=np.sort([*rows[is_case][: size // 2], *rows[~is_case][: size // 2]]))


def format_summary(results: pd.DataFrame) -> str:
    """Return each configuration's means and standard errors, with the threshold chosen on validation."""
    columns = ["train_loss", "train_accuracy", "test_accuracy", "test_auc"]
    rows = {
        key: tables.select_trainings(trainings, key[1], "validation")[columns].agg(["mean", "sem"]).unstack()
        for key, trainings in results.groupby(["warp_sigma_mm", "configuration"])
    }
    return pd.DataFrame(rows).T.round(3).to_string()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("bids_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--warp-sigmas", nargs="+", type=float, default=[WARP_SIGMA_MM, 0])
    parser.add_argument("--only", nargs="+", choices=CONFIGURATIONS, default=CONFIGURATIONS)
    parser.add_argument("--thresholds", nargs="+", type=float, default=[2.4, 3.2, 4])
    parser.add_argument("--voxel-size", type=float, default=2)
    parser.add_argument("--training-size", type=int, help="train on only this many participants")
    parser.add_argument("--device", default="cpu")
    options, group_options = parser.parse_known_args()
    study_options = ["--study", "t-masking", *group_options]
    cohort, config = build_cohort(options.bids_directory, options.output_directory, study_options)
    study = MaskingStudy(cohort, config, options.bids_directory)
    splits = [subsample_training_set(split, options.training_size) for split in study.splits]
    for sigma_mm in options.warp_sigmas:
        with tempfile.TemporaryDirectory() as directory:
            images = StudyImages(Path(directory), len(study.labels), options.voxel_size)
            images.write(cohort.files, sigma_mm)
            names = [name for name in options.only if name != RAW or sigma_mm == options.warp_sigmas[0]]
            if RAW in names:
                images.write_raw(cohort.files, options.bids_directory)
            for split in splits:
                images.write_t_map(split.permutation, split.train, study.labels, options.device)
            draws = {
                (sigma_mm, name, split.permutation, threshold): partial(
                    train_model, images, split, name, threshold, options.device
                )
                for name in names
                for split in splits
                for threshold in ([0] if name in (RAW, NORMALIZED) else options.thresholds)
            }
            results = run_missing_draws(draws, KEY_NAMES, options.results, 1)
    print(format_summary(results))


if __name__ == "__main__":
    main()
