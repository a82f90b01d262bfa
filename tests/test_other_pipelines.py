"""Interoperability: embedding the workflow, applying its transforms, and reusing others' derivatives."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import image_perturbations
import nibabel as nib
import nitransforms
import numpy as np
import pytest
from factories import get_scan_path, write_bids_dataset
from niworkflows.engine.workflows import LiterateWorkflow
from scipy.spatial.transform import Rotation

from bids_cad.anatomy import template
from bids_cad.anatomy.itk import read_transform
from bids_cad.anatomy.reuse import read_mask, read_tissues
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.scans.preprocessed import find_preprocessed
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.derivatives.writing import read_json, write_text
from bids_cad.errors import BadScanError
from bids_cad.imaging.nifti import to_image, to_volume
from bids_cad.workflows.anat import init_anat_wf

MARKER_MM = np.array([-30, -8, 34])


def compute_distances_mm(volume, point_mm):
    return np.linalg.norm(volume.grid.build_points("cpu").numpy().T - point_mm, axis=-1).T


def select_sphere(volume, center_mm, radius_mm):
    return volume.data[compute_distances_mm(volume, center_mm) < radius_mm]


@pytest.fixture(scope="module")
def example(tmp_path_factory, head):
    """The outputs of the manual's example, for an oblique scan stored as PIL, with a marker on the left."""
    directory = tmp_path_factory.mktemp("example")
    volume = to_volume(head)
    volume.data[compute_distances_mm(volume, MARKER_MM) < 6] = 0
    image = image_perturbations.make_oblique(to_image(volume)).as_reoriented([[2, -1], [0, -1], [1, -1]])
    nib.save(image, directory / "sub-01_T1w.nii.gz")
    manual = (Path(__file__).parents[1] / "docs/pipelines.md").read_text()
    with chdir(directory):
        exec(re.search(r"```python\n(from nipype.*?)```", manual, re.DOTALL)[1], namespace := {})
    assert (directory / "results/volumes/sub-01_atlas-CerebrA_volumes.tsv").is_file()
    return next(node for node in namespace["graph"].nodes if node.name == "measure").result.outputs


def test_a_parent_workflow_includes_the_methods_text_once():
    parent = LiterateWorkflow("parent")
    parent.__desc__ = "The parent's methods."
    parent.add_nodes([init_anat_wf(name="first"), init_anat_wf(name="second")])
    methods = parent.visit_desc()
    assert methods.startswith("The parent's methods. T1-weighted scans were processed with bids-cad")
    assert methods.count("[@deepbet]") == 1
    assert "FNIRT" not in methods


def test_building_the_workflow_imports_neither_templateflow_nor_torch():
    script = "import sys; from bids_cad.workflows.anat import init_anat_wf; init_anat_wf(); "
    script += "print({'templateflow', 'torch', 'nilearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.slow
def test_a_marker_on_the_left_stays_on_the_left(example):
    normalized = to_volume(example.normalized)
    left_minimum = select_sphere(normalized, MARKER_MM, 8).min()
    right_minimum = select_sphere(normalized, MARKER_MM * [-1, 1, 1], 8).min()
    assert left_minimum < -2 < right_minimum
    native_marker_mm = image_perturbations.build_rotation(image_perturbations.SLANT)[:3, :3] @ MARKER_MM
    labels = select_sphere(to_volume(example.atlas), native_marker_mm, 20).unique()[1:]
    assert set(template.load_regions()["name"][labels.int().tolist()].str.split("-").str[0]) == {"Left"}
    assert example.passed
    assert read_json(Path(example.qc))["turn_degrees"] == pytest.approx(
        Rotation.from_euler("xyz", image_perturbations.SLANT, degrees=True).magnitude() * 180 / np.pi, abs=5
    )


def resample_with_ants(moving, fixed, transform):
    if not shutil.which("antsApplyTransforms"):
        assert not os.environ.get("CI"), "CI must have ANTs."
        pytest.skip("ANTs is not installed.")
    output_path = moving.with_name("applied.nii")
    subprocess.run(
        ["antsApplyTransforms", "-d", "3", "-i", moving, "-r", fixed, "-t", transform, "-o", output_path],
        check=True,
    )
    return nib.load(output_path).get_fdata()


def resample_with_nitransforms(moving, fixed, transform):
    chain = nitransforms.manip.load(transform, fmt="itk")
    return nitransforms.resampling.apply(chain, moving, reference=fixed, order=1, prefilter=False).get_fdata()


@pytest.mark.filterwarnings("ignore:Reference space not set")
@pytest.mark.parametrize(
    ("resample", "tolerance"), [(resample_with_ants, 0.001), (resample_with_nitransforms, 0.02)]
)
@pytest.mark.parametrize("direction", ["to_template", "to_native"])
@pytest.mark.slow
def test_other_tools_resample_identically(example, tmp_path, resample, tolerance, direction):
    nib.save(to_image(template.load_head().coarsen(3)), tmp_path / "template.nii")
    nib.save(to_image(to_volume(example.t1w).coarsen(3)), tmp_path / "scan.nii")
    if direction == "to_template":
        moving = tmp_path / "scan.nii"
        fixed = tmp_path / "template.nii"
        fixed_mask = template.load_mask()
    else:
        moving = tmp_path / "template.nii"
        fixed = tmp_path / "scan.nii"
        fixed_mask = to_volume(example.mask)
    transform = getattr(example, direction)
    grid = to_volume(fixed).grid
    brain_mask = fixed_mask.resample(grid).numpy() > 0.5
    actual = read_transform(transform).warp_volume(to_volume(moving), grid).numpy()
    expected = resample(moving, fixed, transform)
    assert np.abs(actual - expected)[brain_mask].mean() < tolerance * actual[brain_mask].mean()
    assert np.corrcoef(expected[brain_mask], to_volume(fixed).numpy()[brain_mask])[0, 1] > 0.9


@pytest.mark.slow
def test_the_image_mask_and_tissue_maps_of_fmriprep_are_reused(example, tmp_path, run):
    """The raw file is invalid, and some WM is relabelled as GM, so only reuse can give the expected maps."""
    write_bids_dataset(tmp_path / "bids", ["sub-01_run-1"])
    precomputed = {name: to_volume(getattr(example, name)) for name in ("t1w", "mask", "CSF", "GM", "WM")}
    precomputed["GM"].data[:30] += precomputed["WM"].data[:30]
    precomputed["WM"].data[:30] = 0
    anat_directory = tmp_path / "fmriprep/sub-01/anat"
    anat_directory.mkdir(parents=True)
    for name, volume in precomputed.items():
        suffix = {"t1w": "desc-preproc_T1w", "mask": "desc-brain_mask"}.get(name, f"label-{name}_probseg")
        nib.save(
            to_image(volume).as_reoriented([[0, -1], [1, 1], [2, 1]]),
            anat_directory / f"sub-01_{suffix}.nii.gz",
        )
    exit_code, output = run("participant", "-d", f"anat={tmp_path / 'fmriprep'}")
    assert exit_code == 0, output
    files = ScanFiles(tmp_path / "out", get_scan_path("sub-01_run-1"))
    for name in ("mask", "GM", "WM"):
        np.testing.assert_allclose(to_volume(files[name]).data, precomputed[name].data, atol=0.02)
    methods = (tmp_path / "out/logs/CITATION.md").read_text()
    assert ("the brain mask came from an earlier pipeline" in methods, "deepbet" in methods) == (True, False)
    assert "already finished" in run("participant")[1]


@pytest.mark.slow
def test_maps_that_do_not_match_the_scan_are_rejected(example, tmp_path):
    head = to_volume(example.t1w)
    mask = to_volume(example.mask)
    nib.save(nib.Nifti1Image(mask.numpy(), mask.affine + np.eye(4, k=3) * 400), tmp_path / "far.nii")
    with pytest.raises(BadScanError, match=r"far\.nii does not lie on"):
        read_mask(tmp_path / "far.nii", head)
    with pytest.raises(BadScanError, match="do not add up"):
        read_tissues([Path(example.GM), Path(example.WM), Path(example.mask)], mask.with_data(mask.data > 0))


@pytest.mark.parametrize(
    ("scans", "derivative_names", "expected_index"),
    [
        (["sub-1_run-01"], ["sub-1_run-1_desc-preproc_T1w", "sub-1_desc-preproc_T1w"], 0),
        (["sub-1_echo-01_run-010"], ["sub-1_echo-1_run-0010_desc-preproc_T1w"], 0),
        (["sub-1_run-1"], ["sub-1_run-2_desc-preproc_T1w", "sub-1_space-MNI_desc-preproc_T1w"], None),
        (["sub-1_ses-a"], ["sub-1_desc-preproc_T1w"], 0),
        (["sub-1_ses-a", "sub-1_ses-b"], ["sub-1_desc-preproc_T1w"], None),
        (["sub-1_ses-a", "sub-1_ses-b"], ["sub-1_ses-b_desc-preproc_T1w", "sub-1_ses-a_desc-preproc_T1w"], 1),
        (["sub-1"], ["sub-1_desc-brain_mask", "sub-1_label-GM_probseg"], 0),
        (["sub-1_run-1", "sub-1_run-2"], ["sub-1_desc-brain_mask"], None),
    ],
)
def test_only_files_in_native_space_and_of_the_same_session_are_reused(
    tmp_path, scans, derivative_names, expected_index
):
    paths = [
        tmp_path / "other" / get_scan_path(name).with_name(f"{name}.nii.gz") for name in derivative_names
    ]
    for path in paths:
        write_text("", path)
    reused_paths = find_preprocessed(
        [tmp_path / "other"],
        write_bids_dataset(tmp_path / "bids", scans),
        Scan.from_path(get_scan_path(scans[0])),
    )
    assert list(reused_paths.values()) == ([] if expected_index is None else [paths[expected_index]])
