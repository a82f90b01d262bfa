"""Simulate one scan: a head deformed by individual anatomy, age and disease, with its site's effects."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from bids_cad.anatomy import template
from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.diffeomorphic import fit_transform, remove_folds
from bids_cad.anatomy.skullstrip import compute_brain_mask, is_stripped
from bids_cad.anatomy.tissues import segment_tissues
from bids_cad.anatomy.transform import Transform
from bids_cad.anatomy.volumes import build_native_atlas
from bids_cad.errors import BadScanError
from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Grid, Volume, build_smoothing_matrices
from bids_cad.simulate.atrophy import FIELD_MM, FOCAL_REGIONS, Atrophy, integrate_deformed
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.lesions import PATCH_SCALE_MM, LesionModel
from bids_cad.simulate.motion import add_motion
from bids_cad.simulate.participants import Participant, compute_site_position

# The template is larger than most heads.
TEMPLATE_VOLUME_SCALE = 0.78
# The template's mask follows its cortex. The intracranial volumes that OASIS-1 publishes exceed that mask,
# mapped onto each head by an affine transform, by this fraction: about 1.3 mm of CSF and dura.
TEMPLATE_RIM_FRACTION = 0.06
# The ventricles' rate of growth with age, relative to the rate of grey matter loss.
VENTRICLE_RATE = 6
# Standard deviations between participants, at --anatomy 1.
WARP_SD_MM = 1.5
LOG_SIZE_SD = 0.06
LOG_ASPECT_SD = 0.02
LOG_STRUCTURE_SDS = np.array([0.04, 0.02, 0.2])
# Motion and lesion volumes have a gamma distribution with this shape: their SD is half of their mean.
GAMMA_SHAPE = 4
WARP_SCALE_MM = 16
BIAS_SCALE_MM = 70
# Every head gets a random pose, so that interpolation blur does not identify the patients.
ROTATION_SD_DEGREES = 2
TRANSLATION_SD_MM = 1


@dataclass(frozen=True)
class Head:
    """A source image and its deformation model."""

    image: Volume
    """Scaled so that white matter has intensity 1."""
    atrophy: Atrophy
    build_lesion_model: Callable[[], LesionModel]
    """Cached, and called only if lesions are simulated, since it takes a second."""
    is_stripped: bool = False
    rim_mm3: float = 0
    """The intracranial volume outside the brain mask, which atrophy does not change."""


def _build_head(image: Volume, mask: Volume, to_template: Transform, focus: str | None) -> Head:
    segmentation = segment_tissues(image, mask, to_template)
    box = mask.find_bounding_box(margin_mm=20)
    atlas = build_native_atlas(segmentation.fractions, to_template.compute_inverse()).crop(box)
    fractions = segmentation.fractions.crop(box)
    return Head(
        segmentation.head,
        Atrophy.from_segmentation(atlas, fractions, focus),
        cache(partial(LesionModel.from_segmentation, box, segmentation.head.crop(box), atlas, fractions)),
        is_stripped(image, mask),
    )


@cache
def _load_template_head(focus: str | None = None) -> Head:
    zero_field = Volume(torch.zeros(3, 2, 2, 2), np.eye(4))
    head = _build_head(template.load_head(), template.load_mask(), Transform(np.eye(4), zero_field), focus)
    return replace(head, rim_mm3=TEMPLATE_RIM_FRACTION * float(template.load_mask().data.sum()))


def _load_real_head(path: Path, focus: str | None) -> Head:
    try:
        image = conform_scan(path)
        mask = compute_brain_mask(image)
        to_template = fit_transform(image.with_data(image.data * mask.data), template.load_brain())
        return _build_head(image, mask, to_template, focus)
    except BadScanError as error:
        raise BadScanError(f"{path}: {error}") from error


def _draw_smooth_noise(
    grid: Grid, scale_mm: float, channel_count: int, rng: np.random.Generator
) -> torch.Tensor:
    """Return `channel_count` random fields on `grid`, with knots every `scale_mm` and an RMS of 1."""
    knots = grid.with_spacing(scale_mm)
    noise = torch.as_tensor(rng.normal(size=(channel_count, *knots.shape)), dtype=torch.float32)
    fields = apply_separable(noise, build_smoothing_matrices(grid, knots, 0.6 * scale_mm, "cpu"))
    return fields / fields.square().mean().sqrt()


def _draw_pose(centre: np.ndarray, scales: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an affine that applies the axis `scales` and a random rigid motion about `centre`."""
    matrix = np.eye(4)
    matrix[:3, :3] = (
        Rotation.from_rotvec(rng.normal(0, ROTATION_SD_DEGREES, 3), degrees=True).as_matrix() * scales
    )
    matrix[:3, 3] = centre - matrix[:3, :3] @ centre + rng.normal(0, TRANSLATION_SD_MM, 3)
    return matrix


def _draw_amount(
    mean: float, patient_excess: float, participant: Participant, rng: np.random.Generator
) -> float:
    """Return a gamma variate with the `mean`, or with `patient_excess` more if `participant` is a patient."""
    return (mean + (patient_excess if participant.severity else 0)) * rng.gamma(GAMMA_SHAPE, 1 / GAMMA_SHAPE)


def _add_lesions(
    head: Head, field: Volume, participant: Participant, config: SimulationConfig
) -> tuple[Volume, float]:
    """Return the image of `head` with lesions, and their volume in mm3 after displacement by `field`."""
    rng = np.random.default_rng([config.seed, 5, participant.index])
    volume_ml = _draw_amount(config.lesions, config.disease_lesions, participant, rng)
    if not volume_ml:
        return head.image, 0
    model = head.build_lesion_model()
    mask = model.select_voxels(
        1000 * volume_ml, _draw_smooth_noise(model.susceptibility.grid, PATCH_SCALE_MM, 1, rng)[0]
    )
    volumes_mm3 = integrate_deformed({"lesions": mask.coarsen(FIELD_MM)}, field)
    return model.darken_image(head.image, mask), volumes_mm3["lesions"]


def simulate_scan(participant: Participant, config: SimulationConfig) -> tuple[Volume, dict[str, float]]:
    """Return the image of `participant`, with white matter near 1, and its ground truth values."""
    rng = np.random.default_rng([config.seed, 1, participant.index])
    focus = participant.subtype if participant.severity and participant.subtype in FOCAL_REGIONS else None
    head = _load_real_head(participant.source, focus) if participant.source else _load_template_head(focus)
    variability = 0 if participant.source else config.anatomy
    loss = config.disease_atrophy * participant.severity
    gain = config.disease_ventricles * participant.severity
    age_changes = config.age_atrophy * participant.years_to_add / 10 * np.array([-1, -1, VENTRICLE_RATE])
    individual_changes = variability * LOG_STRUCTURE_SDS * rng.normal(size=3).clip(-2, 2)
    medial_temporal, cortex, ventricles = individual_changes + age_changes + np.log([1, 1, 1 + gain])
    log_loss = np.log(1 - loss)
    field = head.atrophy.solve_field(
        np.array([medial_temporal, cortex, ventricles, cortex + log_loss])
        if focus
        else np.array([medial_temporal + log_loss, cortex, ventricles])
    )

    grid = head.image.grid
    scales = np.ones(3)
    if not participant.source:
        warp = (
            _draw_smooth_noise(field.grid, WARP_SCALE_MM, 3, rng)
            * head.atrophy.structures["intracranial"].smooth(6).data
        )
        field = remove_folds(field.with_data(field.data + variability * WARP_SD_MM * warp))
        log_sex_effect = math.log1p(config.sex_head_size) * (0.5 if participant.sex == "M" else -0.5)
        log_size = math.log(TEMPLATE_VOLUME_SCALE) + log_sex_effect + variability * LOG_SIZE_SD * rng.normal()
        scales = np.exp(log_size / 3 + variability * LOG_ASPECT_SD * rng.normal(size=3))
        grid = grid.with_spacing(config.voxel_size)
    image, lesions_mm3 = _add_lesions(head, field, participant, config)
    if not participant.source:
        image = image.smooth(0.4 * math.sqrt(max(config.voxel_size**2 - 1, 0)))
    if participant.day is not None:
        # The anatomy is the same at every visit, but the pose and the noise are drawn anew.
        rng = np.random.default_rng([config.seed, 4, participant.index, participant.day])
    centre = field.affine[:3] @ [*((np.array(field.grid.shape) - 1) / 2), 1]
    scan = Transform(_draw_pose(centre, scales, rng), field).compute_inverse().warp_volume(image, grid)

    position = float(compute_site_position(participant.site, config.sites))
    exponent = math.exp(config.site_contrast * position)
    noise = config.noise * (1 + config.site_noise * position)
    bias = _draw_smooth_noise(
        grid, BIAS_SCALE_MM, 1, np.random.default_rng([config.seed, 2, participant.site])
    )[0]
    real, imaginary = torch.from_numpy(rng.standard_normal((2, *grid.shape), np.float32)) * noise
    motion_rng = np.random.default_rng([config.seed, 6, participant.index, participant.day or 0])
    motion_mm = _draw_amount(config.motion, config.disease_motion, participant, motion_rng)
    signal = scan.with_data(scan.data**exponent * torch.exp(config.site_bias * bias))
    # A magnitude image has Rician noise.
    magnitude = torch.hypot(add_motion(signal, motion_mm, motion_rng).data + real, imaginary)
    volume_scale = float(scales.prod())
    truth = {
        f"{name}_mm3": mm3 * volume_scale for name, mm3 in head.atrophy.compute_volumes_mm3(field).items()
    }
    truth["intracranial_mm3"] += head.rim_mm3 * volume_scale
    truth |= {
        "medial_temporal_loss": 0 if focus else loss,
        "focal_loss": loss if focus else 0,
        "ventricle_gain": gain,
        "contrast_exponent": exponent,
        "noise": noise,
        "motion_mm": motion_mm,
        "lesions_mm3": lesions_mm3 * volume_scale,
    }
    return scan.with_data(magnitude * (scan.data > 0) if head.is_stripped else magnitude), truth
