"""Compare the registration of bids-cad with greedy's and ANTs', on one thread and in one run.

    python benchmarks/registration.py MICCAI_DIR

MICCAI_DIR is a BIDS dataset of skull-stripped scans with their labels in derivatives/manual.
ANTs' programs must be on PATH. docs/benchmarks.md has the method and the results.
"""

import os

os.environ.update(
    dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"], "1")
)

import argparse
import io
import itertools
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from bids_cad.anatomy import register, template
from bids_cad.anatomy.itk import read_transform, write_transform
from bids_cad.imaging.nifti import to_image, to_volume

HIPPOCAMPI = [47, 48]
MIN_VOXELS = 100


def register_with_bids_cad(moving, fixed, labels, work_directory):
    """Return the CPU seconds, the warped `labels`, and the world coordinates that the template maps to."""
    start = time.process_time()
    registration = register(moving, fixed, device="cpu")
    seconds = time.process_time() - start
    # Accuracy is that of the transform as the derivatives store it.
    write_transform(registration.transform, work_directory / "xfm.h5")
    stored = read_transform(work_directory / "xfm.h5")
    grid = template.load_brain().grid
    return (
        seconds,
        stored.warp_volume(to_volume(labels), grid, "nearest").numpy(),
        stored.map_points(grid).numpy(),
    )


def read_itk_field_points(path):
    """Return the RAS coordinates that the ITK displacement field at `path` maps the template grid to."""
    displacement_lps = nib.load(path).get_fdata().squeeze()
    return template.load_brain().grid.build_points("cpu").numpy() + np.moveaxis(
        displacement_lps * [-1, -1, 1], -1, 0
    )


def run_greedy(command):
    """Run greedy on one thread, with the options in `command`."""
    from picsl_greedy import Greedy3D

    Greedy3D().execute(f"-threads 1 -V 0 {command}", out=io.StringIO())


def fit_greedy(moving, fixed, work_directory):
    """Register `moving` to `fixed`, and return the transforms as the argument of greedy's -r."""
    affine = work_directory / "a.mat"
    warp = work_directory / "w.nii"
    run_greedy(f"-i {fixed} {moving} -a -dof 12 -ia-image-centers -m NCC 2x2x2 -n 50x10x0 -o {affine}")
    run_greedy(f"-i {fixed} {moving} -it {affine} -m NCC 2x2x2 -n 100x50x10 -o {warp}")
    return f"{warp} {affine}"


def register_with_greedy(moving, fixed, labels, work_directory):
    """Return the same as `register_with_bids_cad`, for greedy."""
    composite_path = work_directory / "composite.nii"
    warped_path = work_directory / "labels.nii"
    start = time.process_time()
    transforms = fit_greedy(moving, fixed, work_directory)
    seconds = time.process_time() - start
    run_greedy(f"-rf {fixed} -ri NN -rm {labels} {warped_path} -rc {composite_path} -r {transforms}")
    return seconds, nib.load(warped_path).get_fdata(), read_itk_field_points(composite_path)


def run_ants(program, options):
    """Run the ANTs `program` with the string `options`, and return its CPU seconds."""
    start = os.times()
    subprocess.run([program, "-d", "3", *shlex.split(options)], check=True)
    return sum(os.times()[2:4]) - sum(start[2:4])


def register_with_ants(moving, fixed, labels, work_directory):
    """Return the same as `register_with_bids_cad`, for ANTs with the settings that ANTsPy calls SyN."""
    moving, fixed, labels = (shlex.quote(str(path)) for path in (moving, fixed, labels))
    seconds = run_ants(
        "antsRegistration",
        f"-r [{fixed},{moving},1] -u 0 -z 1 --float 1 -o {work_directory}/ants "
        f"-m mattes[{fixed},{moving},1,32,regular,0.2] -t Affine[0.25] "
        "-c 2100x1200x1200x0 -s 3x2x1x0 -f 4x2x2x1 "
        f"-m mattes[{fixed},{moving},1,32] -t SyN[0.2,3,0] -c [40x20x0,1e-7,8] -s 2x1x0 -f 4x2x1",
    )
    composite_path = work_directory / "composite.nii"
    warped_path = work_directory / "labels.nii"
    transforms = f"-r {fixed} -t {work_directory}/ants1Warp.nii.gz -t {work_directory}/ants0GenericAffine.mat"
    run_ants("antsApplyTransforms", f"{transforms} -i {labels} -n NearestNeighbor -o {warped_path}")
    run_ants("antsApplyTransforms", f"{transforms} -o [{composite_path},1]")
    return seconds, nib.load(warped_path).get_fdata(), read_itk_field_points(composite_path)


ENGINES = {"bids-cad": register_with_bids_cad, "greedy": register_with_greedy, "ants": register_with_ants}


def compute_brain_jacobians(points):
    """Return the Jacobian determinants of `points` in the template's brain, by central differences."""
    brain_mask = template.load_mask().numpy() > 0
    rows = [
        np.stack([derivative[brain_mask] for derivative in np.gradient(component)], -1)
        for component in points
    ]
    return np.linalg.det(np.stack(rows, -2))


def compute_pairwise_dice(label_maps):
    """Return each label's Dice coefficient, averaged over all pairs of `label_maps`."""
    counts = [np.bincount(labels.ravel(), minlength=256) for labels in label_maps]
    return np.mean(
        [
            2 * np.bincount(a[a == b], minlength=256) / np.maximum(count_a + count_b, 1)
            for (a, count_a), (b, count_b) in itertools.combinations(zip(label_maps, counts, strict=True), 2)
        ],
        axis=0,
    )


def measure_engine(engine, scans, label_paths, work_directory):
    """Register `scans` with `engine`, and return its time, accuracy and smoothness."""
    fixed = work_directory / "template.nii"
    nib.save(to_image(template.load_brain()), fixed)
    seconds = []
    warped_labels = []
    jacobians = []
    for scan, labels in zip(scans, label_paths, strict=True):
        elapsed, label_map, points = ENGINES[engine](scan, fixed, labels, work_directory)
        seconds.append(elapsed)
        warped_labels.append(np.rint(label_map).astype(np.uint8))
        jacobians.append(compute_brain_jacobians(points))
    sizes = [
        np.bincount(np.asarray(nib.load(path).dataobj, int).ravel(), minlength=256) for path in label_paths
    ]
    scored_labels = np.flatnonzero(np.min(sizes, axis=0) >= MIN_VOXELS)[1:]
    dice = compute_pairwise_dice(warped_labels)
    return {
        "engine": engine,
        "cpu_seconds": np.mean(seconds),
        "labels": len(scored_labels),
        "dice": dice[scored_labels].mean(),
        "hippocampus": dice[HIPPOCAMPI].mean(),
        "folded_voxels": sum(int((jacobian <= 0).sum()) for jacobian in jacobians),
        "sd_log_jacobian": np.mean([np.log(jacobian[jacobian > 0]).std() for jacobian in jacobians]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("miccai", type=Path)
    parser.add_argument("--scans", nargs="+", default=["1000", "1007", "1122", "1128"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    args = parser.parse_args()
    scans = [args.miccai / f"sub-{label}/anat/sub-{label}_T1w.nii.gz" for label in args.scans]
    label_paths = [
        args.miccai / f"derivatives/manual/sub-{label}/anat/sub-{label}_dseg.nii.gz" for label in args.scans
    ]
    with tempfile.TemporaryDirectory() as work_directory:
        rows = [measure_engine(engine, scans, label_paths, Path(work_directory)) for engine in args.engines]
    print(pd.DataFrame(rows).round(4).to_string(index=False))


if __name__ == "__main__":
    main()
