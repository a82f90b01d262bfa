"""The fsl engine. The tests that run FSL skip where it is not installed."""

import os
import subprocess

import image_perturbations
import nibabel as nib
import nitransforms
import numpy as np
import pytest
from factories import write_bids_dataset, write_derivatives
from nipype import Node

from bids_cad.anatomy import template
from bids_cad.anatomy.fsl import read_fnirt
from bids_cad.anatomy.itk import read_transform
from bids_cad.derivatives.writing import read_json
from bids_cad.execution import failures
from bids_cad.execution.fsl import build_search_path
from bids_cad.imaging.nifti import to_image, to_volume
from bids_cad.workflows import fsl
from bids_cad.workflows.anat import init_anat_wf

requires_fsl = pytest.mark.skipif(bool(fsl.list_missing_components()), reason="FSL is not installed.")
# A single coarse level takes seconds, whereas the real configuration takes minutes.
COARSE_FNIRT_OPTIONS = ["--subsamp=2", "--miter=2", "--infwhm=6", "--reffwhm=6", "--lambda=50", "--estint=1"]
COARSE_FNIRT_OPTIONS += [
    "--applyrefmask=1",
    "--applyinmask=1",
    "--warpres=20,20,20",
    "--intmod=global_linear",
]


def reorient_to_las(image):
    return image.as_reoriented([[0, -1], [1, 1], [2, 1]])


ORIENTATIONS = {
    "RAS": lambda image: image,
    "LAS": reorient_to_las,
    "oblique": image_perturbations.make_oblique,
}


def run_fsl(*command, cwd=None):
    environment = os.environ | {"PATH": build_search_path(), "FSLOUTPUTTYPE": "NIFTI"}
    subprocess.run(command, check=True, cwd=cwd, env=environment)


def assert_matches_applywarp(transform, scan, reference, field):
    output_path = field.with_name("applied.nii")
    run_fsl(
        "applywarp", f"--in={scan}", f"--ref={reference}", f"--warp={field}", f"--out={output_path}", "--rel"
    )
    expected = to_volume(output_path)
    brain_mask = template.load_mask().resample(expected.grid).data > 0.5
    actual = transform.warp_volume(to_volume(scan), expected.grid)
    assert transform.field.data[:, brain_mask].std() > 0.3, "The warp must have a nonlinear component."
    assert (actual.data - expected.data)[brain_mask].abs().max() < 0.01 * expected.data[brain_mask].mean()


@pytest.mark.parametrize("scan_orientation", ORIENTATIONS)
@pytest.mark.parametrize("reference_orientation", ["RAS", "LAS"])
def test_a_field_in_fsl_coordinates_matches_nitransforms(tmp_path, scan_orientation, reference_orientation):
    """The field is that of one FLIRT matrix, and the affine part is given as another."""
    scan = nib.Nifti1Image(np.ones((9, 10, 11)), nib.affines.from_matvec(np.diag([2, 3, 4]), [5, -9, 7]))
    scan = ORIENTATIONS[scan_orientation](scan)
    reference = ORIENTATIONS[reference_orientation](to_image(template.load_mask().coarsen(20)))
    matrices = {
        "total": image_perturbations.build_rotation([5, 20, -9]) @ np.diag([1.1, 0.9, 1, 1]),
        "affine": image_perturbations.build_rotation([9, 0, 3]),
    }
    matrices["total"][:3, 3] = [4, -6, 11]
    index = np.moveaxis(np.indices(reference.shape), 0, -1)
    index[..., 0] = index[::-1, ..., 0] if reference_orientation == "RAS" else index[..., 0]
    points_mm = index * reference.header.get_zooms()
    field = nib.affines.apply_affine(np.linalg.inv(matrices["total"]), points_mm) - points_mm
    nib.save(nib.Nifti1Image(field, reference.affine), tmp_path / "field.nii")
    nib.save(scan, tmp_path / "scan.nii")
    expected = {}
    for name, matrix in matrices.items():
        np.savetxt(tmp_path / name, matrix)
        expected[name] = nitransforms.io.fsl.FSLLinearTransform.from_filename(tmp_path / name).to_ras(
            scan, reference
        )

    transform = read_fnirt(tmp_path / "field.nii", tmp_path / "affine", tmp_path / "scan.nii")
    grid = to_volume(reference).grid
    np.testing.assert_allclose(transform.matrix, expected["affine"], atol=1e-3)
    np.testing.assert_allclose(
        transform.map_points(grid), grid.build_points("cpu", expected["total"]), atol=0.01
    )


def test_without_fsl_the_option_is_rejected_before_anything_is_written(tmp_path, run, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("FSLDIR", raising=False)
    write_bids_dataset(tmp_path / "bids", ["sub-01"])
    exit_code, output = run("participant", "--registration", "fsl")
    assert (exit_code, "cannot find flirt, fnirt" in output, "Install FSL" in output) == (64, True, True)
    assert not (tmp_path / "out").exists()


def test_programs_are_run_from_fsldir_without_a_change_to_path(tmp_path, monkeypatch):
    monkeypatch.setenv("FSLDIR", str(tmp_path))
    monkeypatch.setenv("PATH", os.defpath)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/flirt").write_text("#!/bin/sh\nexit 7\n")
    (tmp_path / "bin/flirt").chmod(0o755)
    (image_path := tmp_path / "scan.nii").touch()
    assert fsl.list_missing_components() == ["fnirt", "$FSLDIR/etc/flirtsch/T1_2_MNI152_2mm.cnf"]
    node = Node(fsl.Flirt(in_file=image_path, reference=image_path), "flirt", base_dir=tmp_path)
    error = failures.run_node(node, updatehash=False, task_id=1)["error"]
    assert "'flirt' returned non-zero exit status 7" in str(error)
    assert os.environ["PATH"] == os.defpath


def test_the_default_engine_is_that_of_the_existing_derivatives(tmp_path, run):
    bids = write_bids_dataset(tmp_path / "bids", ["sub-01", "sub-02"])
    for name in ("sub-01", "sub-02"):
        write_derivatives(bids, tmp_path / "out", name, {"eTIV": 1}, engine="fsl")
    assert "2 of 2 scans are already finished" in run("participant")[1]
    assert "FNIRT" in (tmp_path / "out/logs/CITATION.md").read_text()
    write_derivatives(bids, tmp_path / "out", "sub-02", {"eTIV": 1}, engine="torch")
    exit_code, output = run("participant")
    assert (exit_code, "registered by fsl and torch" in output) == (64, True)


@pytest.mark.slow
@requires_fsl
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_resampling_matches_applywarp(tmp_path, head, orientation):
    nib.save(ORIENTATIONS[orientation](head), tmp_path / "scan.nii")
    nib.save(to_image(template.load_head().coarsen(4)), tmp_path / "ref.nii")
    run_fsl("flirt", "-in", "scan", "-ref", "ref", "-omat", "affine", "-nosearch", cwd=tmp_path)
    run_fsl(
        "fnirt", "--in=scan", "--ref=ref", "--aff=affine", "--fout=field", *COARSE_FNIRT_OPTIONS, cwd=tmp_path
    )
    scan, reference, field = (tmp_path / f"{name}.nii" for name in ("scan", "ref", "field"))
    assert_matches_applywarp(read_fnirt(field, tmp_path / "affine", scan), scan, reference, field)


@pytest.mark.slow
@requires_fsl
def test_the_workflow_runs_fsl_in_any_directory_and_stores_its_transform(tmp_path, head, monkeypatch):
    monkeypatch.setenv("PATH", build_search_path())
    monkeypatch.setenv("FSLDIR", str(tmp_path / "fsl"))
    fsl.find_config_file().parent.mkdir(parents=True)
    fsl.find_config_file().write_text("\n".join(COARSE_FNIRT_OPTIONS) + "\n")
    nib.save(image_perturbations.make_oblique(reorient_to_las(head)), tmp_path / "scan.nii")
    workflow = init_anat_wf("fsl")
    workflow.base_dir = tmp_path / "it's $(my) work"
    workflow.inputs.inputnode.t1w = tmp_path / "scan.nii"
    outputs = {node.name: node.result.outputs for node in workflow.run().nodes}
    assert read_json(tmp_path / outputs["measure"].qc)["reasons"] == []
    transform = read_transform(outputs["measure"].to_template)
    field = tmp_path / outputs["fnirt"].field_file
    assert_matches_applywarp(transform, outputs["prepare"].head, outputs["prepare"].reference_head, field)
