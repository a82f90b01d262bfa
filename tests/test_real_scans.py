"""Real scans, both unchanged and with perturbations that simulate difficult acquisitions."""

import image_perturbations
import nibabel as nib
import numpy as np
import pathology
import pytest
from factories import measure_head

from bids_cad.anatomy import template
from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.head_size import estimate_tiv_mm3
from bids_cad.errors import BadScanError
from bids_cad.imaging.nifti import to_volume

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clean(real_data):
    path = sorted(real_data.glob("ixi/sub-*/anat/*T1w.nii.gz"))[10]
    return nib.as_closest_canonical(nib.load(path)), measure_head(conform_scan(path))


def make_oblique_with_long_neck(image):
    return image_perturbations.make_oblique(image_perturbations.extend_neck(image))


def compute_dice(actual_mask, expected_mask):
    return float(2 * (actual_mask & expected_mask).sum() / (actual_mask.sum() + expected_mask.sum()))


@pytest.mark.parametrize(
    ("perturb", "max_median_percent"),
    # Resampling a rotated 2 mm image blurs it, and MP2RAGE has a different contrast.
    [
        (make_oblique_with_long_neck, 0.6),
        (image_perturbations.tilt_head, 2.5),
        (image_perturbations.simulate_mp2rage, 2.5),
    ],
)
def test_a_difficult_scan_gives_the_volumes_of_the_clean_one(clean, tmp_path, perturb, max_median_percent):
    image, expected = clean
    nib.save(perturb(image), tmp_path / "scan.nii")
    scan = measure_head(conform_scan(tmp_path / "scan.nii"))
    difference_percent = 100 * (scan.volumes / expected.volumes - 1).abs()
    assert not scan.reasons
    assert difference_percent.median() < max_median_percent
    assert difference_percent[["eTIV", "Total-Brain"]].max() < 1.5
    assert float(scan.mask.data.sum() / expected.mask.data.sum()) == pytest.approx(1, abs=0.015)


def test_an_image_that_is_not_of_a_brain_fails(clean):
    assert "does not match the template" in " ".join(
        measure_head(to_volume(image_perturbations.make_phantom(clean[0]))).reasons
    )


def test_a_brain_with_a_flipped_anterior_posterior_axis_fails(clean):
    brain = clean[1].segmentation.head.data * clean[1].mask.data
    assert measure_head(clean[1].mask.with_data(brain.flip(1))).reasons


def test_a_scan_that_cuts_off_the_brain_fails(real_data):
    scan = measure_head(conform_scan(real_data / "heads/sub-cutoff/anat/sub-cutoff_T1w.nii.gz"))
    assert "outside the image" in scan.reasons[0]
    assert any("cut_area_mm2" in reason and "over 2500" in reason for reason in scan.reasons)


def test_a_scan_that_lacks_2_mm_of_the_vertex_passes_and_one_that_lacks_12_mm_fails(clean):
    scan = clean[1]
    tissue_mask = scan.mask.with_data(scan.segmentation.fractions.data[1:].sum(0) > 0.5)
    grazed, cut = (measure_head(pathology.cut_vertex(to_volume(clean[0]), tissue_mask, mm)) for mm in (2, 12))
    assert grazed.quality["cut_area_mm2"] > 200
    assert not grazed.reasons
    assert "cuts through the brain" in " ".join(cut.reasons)


@pytest.mark.parametrize(
    ("quantile", "expected_measure"), [(0.03, "cyst_asymmetry"), (0.4, "mass_asymmetry")]
)
def test_a_mass_of_4_cm_fails(clean, quantile, expected_measure):
    head = pathology.add_mass(to_volume(clean[0]), clean[1].mask, pathology.MASS_OFFSETS_MM[0], 20, quantile)
    reasons = measure_head(head).reasons
    assert expected_measure in " ".join(reasons)
    assert all("mass lesion" in reason for reason in reasons)


def test_a_patient_with_50_ml_of_lesions_passes_and_fails_with_gadolinium(real_data):
    plain, enhanced = (
        measure_head(conform_scan(real_data / f"ms/sub-19/anat/sub-19_{suffix}.nii.gz"))
        for suffix in ("T1w", "ce-gad_T1w")
    )
    assert not plain.reasons
    (reason,) = enhanced.reasons
    assert "gadolinium" in reason


def test_a_t2_weighted_scan_fails_for_its_contrast(real_data):
    try:
        reasons = measure_head(conform_scan(real_data / "ms/sub-19/anat/sub-19_T2w.nii.gz")).reasons
    except BadScanError as error:
        reasons = [str(error)]
    assert "not T1-weighted" in reasons[0]
    assert "gadolinium" not in " ".join(reasons)


@pytest.mark.parametrize(("label", "reference_ml"), [("0354", 1367), ("0377", 1567)])
def test_a_noisy_head_passes_and_has_the_head_size_that_oasis_publishes(real_data, label, reference_ml):
    """0354 has bright marrow next to the brain, and 0377 a thick skull with little CSF."""
    scan = measure_head(conform_scan(real_data / f"oasis/sub-{label}/anat/sub-{label}_run-1_T1w.nii.gz"))
    assert not scan.reasons
    assert scan.volumes["eTIV"] / 1000 == pytest.approx(reference_ml, rel=0.07)
    assert scan.volumes["eTIV"] > scan.volumes[["Total-Brain", "Total-CSF"]].sum()


def test_head_size_does_not_follow_a_tight_reused_mask(clean):
    scan = clean[1]
    tight_mask = scan.mask.with_data(scan.mask.smooth(3).data > 0.8)
    etiv_mm3 = estimate_tiv_mm3(to_volume(clean[0]), tight_mask, is_mask_reused=True)
    assert etiv_mm3 == pytest.approx(scan.volumes["eTIV"], rel=1e-3)


def test_a_stripped_brain_of_90_years_passes_and_matches_its_manual_labels(real_data):
    scan = measure_head(conform_scan(real_data / "miccai/sub-1128/anat/sub-1128_T1w.nii.gz"))
    assert scan.is_stripped
    assert not scan.reasons
    manual = nib.load(real_data / "miccai/derivatives/manual/sub-1128/anat/sub-1128_dseg.nii.gz")
    manual = np.asarray(nib.as_closest_canonical(manual).dataobj)
    labels = template.load_regions().reset_index().set_index("name")["index"]
    for name, label, min_dice in [
        ("Right-Hippocampus", 47, 0.7),
        ("Left-Hippocampus", 48, 0.7),
        ("Right-Lateral-Ventricle", 51, 0.85),
        ("Left-Lateral-Ventricle", 52, 0.85),
    ]:
        assert compute_dice(scan.atlas.numpy() == labels[name], manual == label) > min_dice, name
