"""Run `group` with the image models on a cohort that is large enough for a deconfounded AUC.

Processing that many scans would take over ten minutes, so their 2 mm maps are synthesized from the template.
The cases have a volume loss in the hippocampi. The second site has twice as many cases as the first, and a
larger effect of its own in the superior frontal cortex.
"""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from commands import Study
from factories import write_bids_dataset, write_derivatives
from scipy import ndimage

from bids_cad.anatomy import template
from bids_cad.derivatives.images import write_image
from bids_cad.imaging.volume import Volume

pytestmark = pytest.mark.slow

SITE_SIZE = 24
CASE_COUNTS = {"site1": 8, "site2": 16}
DISEASE_REGION = "Hippocampus"
DISEASE_VOLUME_RATIO = 0.8
SITE_REGION = "Superior-Frontal"
SITE_VOLUME_RATIO = 1.3
# The individual variation of the log-Jacobian is a Gaussian random field.
NOISE_SD = 0.08
NOISE_SIGMA_VOXELS = 3
IMAGE_MODELS = ["voxel-linear", "cnn"]
# The smoothing of the maps and the resolution of Grad-CAM, as docs/methods.md states them.
SMOOTHING_FWHM_MM = 6
GRAD_CAM_RESOLUTION_MM = 16


def load_atlas_labels():
    return template.load_atlas().resample(template.get_map_grid(), "nearest").data.int()


def build_region_mask(pattern):
    names = template.load_regions()["name"]
    return np.isin(load_atlas_labels().numpy(), names.index[names.str.contains(pattern)])


def compute_distance_to_disease_mm():
    return ndimage.distance_transform_edt(~build_region_mask(DISEASE_REGION), template.MAP_MM)


def draw_smooth_noise(shape, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), NOISE_SIGMA_VOXELS, mode="wrap")
    return noise * (NOISE_SD / noise.std())


def generate_participants(rng):
    rows = [
        {"site": site, "group": "patient" if index < case_count else "control"}
        for site, case_count in CASE_COUNTS.items()
        for index in range(SITE_SIZE)
    ]
    return pd.DataFrame(rows).assign(
        participant_id=[f"sub-{index:02}" for index in range(len(rows))],
        age=rng.normal(65, 8, len(rows)).round(1),
        sex=rng.choice(["F", "M"], len(rows)),
    )


def write_synthetic_derivatives(study, participants, rng):
    """Write each participant's log-Jacobian, modulated grey matter and regional volumes."""
    grid = template.get_map_grid()
    atlas = load_atlas_labels()
    grey_matter = template.is_kind(atlas, "cortex", "deep", "cerebellar-cortex").numpy()
    disease_effect = np.log(DISEASE_VOLUME_RATIO) * build_region_mask(DISEASE_REGION)
    site_effect = np.log(SITE_VOLUME_RATIO) * build_region_mask(SITE_REGION)
    for participant in participants.itertuples():
        log_jacobian = draw_smooth_noise(grid.shape, rng)
        if participant.group == "patient":
            log_jacobian += disease_effect
        if participant.site == "site2":
            log_jacobian += site_effect
        jacobian = np.exp(log_jacobian)
        region_volumes = grid.voxel_mm3 * np.bincount(atlas.numpy().ravel(), jacobian.ravel())
        volumes = {"eTIV": np.nan} | {
            name: region_volumes[label] for label, name in template.load_regions()["name"].items()
        }
        files = write_derivatives(study.bids, study.out, participant.participant_id, volumes)
        for output, values in {"log_jacobian": log_jacobian, "modulated": grey_matter * jacobian}.items():
            write_image(Volume(torch.from_numpy(values), grid.affine), files[output], np.int16, 2**-10)
        # The completion record holds the size of each output.
        files.write_record(files.fingerprint)


@pytest.fixture(scope="module")
def analysis_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthetic maps")
    study = Study(root / "bids", root / "out")
    rng = np.random.default_rng(0)
    participants = generate_participants(rng)
    write_bids_dataset(study.bids, participants["participant_id"], participants.to_csv(sep="\t", index=False))
    write_synthetic_derivatives(study, participants, rng)
    study.run("group", "--confounds", "age", "sex", "--models", *IMAGE_MODELS, "--nprocs", 1)
    return study.out / "group/main"


@pytest.mark.parametrize("model", [*IMAGE_MODELS, "selected"])
def test_the_image_models_detect_the_planted_loss(analysis_directory, model):
    scores = pd.read_csv(analysis_directory / "scores.tsv", sep="\t", index_col="model").loc[model]
    assert scores["n"] == SITE_SIZE * len(CASE_COUNTS)
    assert 20 <= scores["effective_n"] < scores["n"]
    assert scores["auc_deconfounded"] > 0.85
    assert scores["auc_deconfounded_low"] > 0.5
    verdicts = json.loads((analysis_directory / "verdict.json").read_text())
    assert verdicts["models"][model]["verdict"] == scores["verdict"] == "signal"


def test_the_confounds_alone_give_no_signal(analysis_directory):
    scores = pd.read_csv(analysis_directory / "scores.tsv", sep="\t", index_col="model").loc["confounds-only"]
    assert scores["auc_deconfounded_low"] < 0.5


@pytest.mark.parametrize("map_name", ["GM", "logjacobian"])
def test_the_t_map_shows_the_disease_and_not_the_site_effect(analysis_directory, map_name):
    t_map = nib.load(analysis_directory / f"tmap_{map_name}.nii.gz").get_fdata()
    assert compute_distance_to_disease_mm().flat[np.abs(t_map).argmax()] < SMOOTHING_FWHM_MM / 2
    assert t_map[build_region_mask(DISEASE_REGION)].mean() < -4
    # An unadjusted t-test would give about 2 here, because the site is associated with the diagnosis.
    assert abs(t_map[build_region_mask(SITE_REGION)].mean()) < 1


def test_the_displayed_mask_has_the_median_threshold_of_the_linear_model(analysis_directory):
    folds = pd.read_csv(analysis_directory / "folds.tsv", sep="\t")
    threshold = folds.query("model == 'voxel-linear'")["setting"].median()
    t_map, mask = (
        nib.load(analysis_directory / f"{kind}_GM.nii.gz").get_fdata() for kind in ("tmap", "tmask")
    )
    assert threshold > 0
    assert np.abs(t_map[mask > 0]).min() == pytest.approx(threshold, abs=0.01)


def test_grad_cam_ranks_the_planted_regions_and_their_neighbors_first(analysis_directory):
    """At Grad-CAM's resolution, the inferior lateral ventricles cannot be separated from the hippocampi."""
    regions = pd.read_csv(analysis_directory / "gradcam_regions.tsv", sep="\t")
    assert {"Left-Hippocampus", "Right-Hippocampus"} <= set(regions["name"][:4])
    distance_mm = compute_distance_to_disease_mm()
    for name in regions["name"][:4]:
        assert distance_mm[build_region_mask(name)].mean() < GRAD_CAM_RESOLUTION_MM / 2, name
    grad_cam = nib.load(analysis_directory / "gradcam.nii.gz").get_fdata()
    assert distance_mm.flat[grad_cam.argmax()] < GRAD_CAM_RESOLUTION_MM / 2
    disease_mean = grad_cam[build_region_mask(DISEASE_REGION)].mean()
    assert disease_mean > 3 * grad_cam[build_region_mask(SITE_REGION)].mean()
