"""Copy the derivatives of the t-masking study's scans, and replace each warp by FNIRT's.

Usage: python benchmarks/fnirt_warps.py BIDS_DIR OUTPUT_DIR FNIRT_OUTPUT_DIR [options of FNIRT]

FNIRT starts from the torch engine's affine transform, so that only the nonlinear registration differs. The
copy is valid only for `masking_study.py --warp-sigmas 0` and `warp_stiffness.py`. An interrupted run resumes.
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from cohort_options import build_cohort

from bids_cad.anatomy.fsl import build_registration_inputs, compute_world_to_fsl, read_fnirt
from bids_cad.anatomy.itk import read_transform, write_transform
from bids_cad.derivatives.images import write_image
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.imaging.nifti import to_volume
from bids_cad.workflows.fsl import FNIRT_CONFIG


def replace_warp(files: ScanFiles, fnirt_options: list[str], directory: Path) -> None:
    """Run FNIRT with `fnirt_options` in `directory`, and overwrite the transform of `files`."""
    images = build_registration_inputs(to_volume(files["t1w"]), to_volume(files["mask"]))
    for name, image in images.items():
        write_image(image, directory / f"{name}.nii.gz")
    scan_to_fsl, reference_to_fsl = (
        compute_world_to_fsl(images[name].grid) for name in ("head", "reference_head")
    )
    matrix = reference_to_fsl @ np.linalg.inv(scan_to_fsl @ read_transform(files["to_template"]).matrix)
    np.savetxt(directory / "affine.mat", matrix)
    command = "fnirt --in=head --ref=reference_head --refmask=reference_mask --aff=affine.mat"
    subprocess.run(
        [*command.split(), "--fout=field", f"--config={FNIRT_CONFIG}", *fnirt_options],
        cwd=directory,
        env=os.environ | {"FSLOUTPUTTYPE": "NIFTI_GZ"},
        check=True,
    )
    transform = read_fnirt(directory / "field.nii.gz", directory / "affine.mat", directory / "head.nii.gz")
    write_transform(transform, files["to_template"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bids_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("fnirt_directory", type=Path)
    options, fnirt_options = parser.parse_known_args()
    cohort, _ = build_cohort(options.bids_directory, options.output_directory, ["--study", "t-masking"])
    if not options.fnirt_directory.exists():
        shutil.copytree(options.output_directory, options.fnirt_directory)
    for original in cohort.files:
        files = ScanFiles(options.fnirt_directory, original.source)
        if filecmp.cmp(original["to_template"], files["to_template"], shallow=False):
            with tempfile.TemporaryDirectory() as directory:
                replace_warp(files, fnirt_options, Path(directory))
            print(files.name, flush=True)


if __name__ == "__main__":
    main()
