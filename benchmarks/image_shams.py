"""Measure the image models' false positive rate, on sham diagnoses that depend only on confounds.

Usage: python benchmarks/image_shams.py BIDS_DIR OUTPUT_DIR RESULTS.tsv [--draws N] [--step N] [--jobs N]

OUTPUT_DIR has the processed scans of BIDS_DIR, whose confounds must be site, age, sex and eTIV. Its own
diagnosis is not used. Each draw is added to RESULTS.tsv when it finishes, so an interrupted run resumes.
"""

import argparse
import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
from cohort_options import build_cohort
from draws import run_missing_draws
from networks import score_image_models

from bids_cad.analysis import voxel_maps
from bids_cad.analysis.voxel_statistics import compute_voxel_statistics
from bids_cad.config import IMAGE_MODELS, AnalysisConfig
from bids_cad.disk_array import select_lattice_columns
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.training import VoxelOptions
from bids_cad.thresholds import SIGNIFICANCE


def draw_sham(dataset: Dataset, draw: int) -> tuple[Dataset, str]:
    """Return `dataset` with a sham diagnosis, and its kind. `draw` sets the kind and the seed."""
    rng = np.random.default_rng(draw)
    kind = list(cohorts.SHAMS)[draw % len(cohorts.SHAMS)]
    risk = cohorts.draw_sham_risk(dataset.confounds.rename(columns={"eTIV": "head_size"}), kind, rng)
    return dataclasses.replace(dataset, y=cohorts.draw_labels(risk, rng)), kind


def run_voxel_test(dataset: Dataset, draw: int) -> pd.DataFrame:
    """Return whether any voxel is significant, after correction, for the sham diagnosis `draw`."""
    labelled, kind = draw_sham(dataset, draw)
    p_values = compute_voxel_statistics(labelled, draw).p_values
    return pd.DataFrame({"kind": [kind], "is_significant": p_values.min() < SIGNIFICANCE})


def run_draw(dataset: Dataset, voxels: VoxelOptions, draw: int) -> pd.DataFrame:
    """Return the scores of the image models on the sham diagnosis `draw`."""
    labelled, kind = draw_sham(dataset, draw)
    options = AnalysisConfig(models=IMAGE_MODELS, random_seed=draw).training_options
    return score_image_models(labelled, options, voxels).assign(kind=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bids_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--step", type=int, default=1, help="keep one in this many voxels along each axis")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--voxel-test", action="store_true", help="measure its family-wise error instead")
    options = parser.parse_args()
    cohort, _ = build_cohort(options.bids_directory, options.output_directory, [])
    brain_mask = voxel_maps.build_voxel_mask()
    step = options.step
    with tempfile.TemporaryDirectory() as directory:
        stack = voxel_maps.create_map_stack(Path(directory), len(cohort.files))
        voxel_maps.stack_maps(cohort.files, stack)
        source = stack if step == 1 else stack[:].take(select_lattice_columns(brain_mask, step), 1)
        dataset = Dataset.from_array(source, cohort.confounds, cohort.groups)
        voxels = VoxelOptions(brain_mask[:, ::step, ::step, ::step].copy(), options.device)
        run = partial(run_voxel_test, dataset) if options.voxel_test else partial(run_draw, dataset, voxels)
        draws = {(draw,): partial(run, draw) for draw in range(options.draws)}
        results = run_missing_draws(draws, ["draw"], options.results, options.jobs)
    if options.voxel_test:
        print(results.pivot_table("is_significant", "kind", aggfunc=["mean", "count"], margins=True))
        return
    results = results.eval("signal = verdict == 'signal'")
    print(results.pivot_table(["auc_deconfounded", "signal"], "kind", "model").round(3).to_string())
    columns = ["auc", "auc_deconfounded", "signal"]
    print(results.groupby("model")[columns].agg(["mean", "sem", "count"]).round(3).to_string())


if __name__ == "__main__":
    main()
