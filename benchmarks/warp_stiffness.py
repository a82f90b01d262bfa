"""Compare FNIRT's warp with the torch engine's, after smoothing that by several sigmas.

Usage: python benchmarks/warp_stiffness.py TORCH_OUTPUT_DIR FSL_OUTPUT_DIR

Each scan in FSL_OUTPUT_DIR must be in TORCH_OUTPUT_DIR too, and is skipped if it has the same warp there.
`medial_temporal_ml` is the volume onto which the warp maps the template's medial temporal lobe. Atrophy
that lowers it has left the registered image.
"""

import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bids_cad.anatomy import template
from bids_cad.anatomy.itk import read_transform
from bids_cad.anatomy.region_masks import build_region_mask
from bids_cad.anatomy.spatial import MIN_JACOBIAN
from bids_cad.anatomy.transform import Transform, compute_jacobian
from bids_cad.derivatives.scan import ScanFiles, iterate_recorded_scans
from bids_cad.imaging.volume import Volume
from bids_cad.simulate.atrophy import MEDIAL_TEMPORAL

SIGMAS_MM = (0, 2, 4, 6, 8, 10, 14)


def measure_warp(transform: Transform, reference: Transform) -> dict[str, float]:
    """Return the roughness of `transform`, its distance from `reference`, and the volume that it implies."""
    grid = template.get_map_grid()
    brain = template.load_mask().resample(grid).data > 0.5
    lobe = build_region_mask(template.load_atlas().resample(grid, "nearest").data, MEDIAL_TEMPORAL)
    points = transform.map_points(grid)
    jacobian = compute_jacobian(Volume(points, grid.affine)).data
    return {
        "log_jacobian_sd": float(jacobian[brain].clamp(min=MIN_JACOBIAN).log().std()),
        "distance_mm": float((points - reference.map_points(grid)).norm(dim=0)[brain].mean()),
        "medial_temporal_ml": float(jacobian[lobe].sum()) * grid.voxel_mm3 / 1000,
    }


def main(torch_directory: Path, fsl_directory: Path) -> None:
    rows = {}
    for files in iterate_recorded_scans(fsl_directory):
        fnirt = read_transform(files["to_template"])
        transform = read_transform(ScanFiles(torch_directory, files.source)["to_template"])
        if transform.field.data.equal(fnirt.field.data):
            continue
        rows[files.name, "FNIRT"] = measure_warp(fnirt, fnirt)
        for sigma_mm in SIGMAS_MM:
            smoothed = replace(transform, field=transform.field.smooth(sigma_mm))
            rows[files.name, f"torch, {sigma_mm} mm"] = measure_warp(smoothed, fnirt)
    table = pd.DataFrame(rows).T
    print(
        table.round(3).to_string(), table.groupby(level=1, sort=False).mean().round(3).to_string(), sep="\n\n"
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
