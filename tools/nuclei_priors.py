"""The probability of each nucleus in the template, fused from three sources of labels.

The sources are SAMSEG's atlas, the FreeSurfer labels of two AOMIC participants, and CerebrA. The first two
reach the template by the registration of bids-cad, so they have the same systematic errors as a scan.
"""

import numpy as np
import samseg_atlas
import torch

from bids_cad.anatomy import template
from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.diffeomorphic import fit_transform
from bids_cad.anatomy.skullstrip import compute_brain_mask
from bids_cad.imaging.nifti import to_volume

# The left and right FreeSurfer labels, and the weights of SAMSEG, AOMIC and CerebrA.
NUCLEI = {
    "Hippocampus": ((17, 53), (1, 4, 0)),
    "Amygdala": ((18, 54), (3, 1, 1)),
    "Thalamus": ((10, 49), (1, 1, 1)),
    "Caudate": ((11, 50), (1, 1, 1)),
    "Putamen": ((12, 51), (1, 1, 1)),
    "Pallidum": ((13, 52), (1, 1, 1)),
    "Accumbens-Area": ((26, 58), (1, 1, 1)),
}
CSF_LABELS = (4, 43, 5, 44, 14, 24, 31, 63)
CSF_WEIGHTS = (1, 1, 0)
# The prior is partly conditional on a voxel being tissue, since a scan's own contrast shows its CSF.
CSF_DISCOUNT = 0.6
# SAMSEG's atlas is probabilistic already. The other sources are smoothed by this.
LABEL_SIGMA_MM = 0.6
MIN_PROBABILITY = 0.05
AOMIC_PARTICIPANTS = ("sub-aomic1", "sub-aomic2")
# Typical T1-weighted intensities by FreeSurfer label, from which SAMSEG's atlas is rendered for registration.
INTENSITIES = {
    (2, 41, 7, 46, 85): 1,
    (16, 28, 60, 13, 52): 0.93,
    (10, 49, 77): 0.85,
    (12, 51): 0.8,
    (11, 50): 0.74,
    (26, 58, 30, 62, 80): 0.7,
    (3, 42, 8, 47, 17, 53, 18, 54): 0.66,
    (31, 63): 0.45,
    (24,): 0.3,
    (4, 43, 5, 44, 14, 15, 72): 0.25,
}


def select_label_groups(labels, groups):
    """Return a volume with one mask for each of `groups`, which are sequences of values of `labels`."""
    return labels.with_data(torch.stack([torch.isin(labels.data, torch.tensor(group)) for group in groups]))


def warp_to_template(brain, probabilities):
    """Register `brain` to the template, and resample `probabilities` with that transform."""
    fixed = template.load_brain()
    return fit_transform(brain, fixed).warp_volume(probabilities, fixed.grid)


def load_samseg_source(wheel_path):
    """Return SAMSEG's probabilities of `NUCLEI` and of CSF, on the template grid."""
    rendering = {label: value for labels, value in INTENSITIES.items() for label in labels}
    groups = [*(labels for labels, _ in NUCLEI.values()), CSF_LABELS]
    atlas = samseg_atlas.load_weighted_probabilities(
        wheel_path, [rendering, *(dict.fromkeys(labels, 1) for labels in groups)]
    )
    return warp_to_template(atlas.with_data(atlas.data[0]), atlas.with_data(atlas.data[1:])).data


def load_aomic_source(heads_directory):
    """Return the mean over `AOMIC_PARTICIPANTS` of the masks of `NUCLEI` and of CSF, on the template grid."""
    # FreeSurfer leaves the CSF outside the ventricles unlabelled.
    groups = [*(labels for labels, _ in NUCLEI.values()), (0, *CSF_LABELS)]
    masks = []
    for name in AOMIC_PARTICIPANTS:
        head = conform_scan(heads_directory / f"{name}/anat/{name}_T1w.nii.gz")
        labels = to_volume(heads_directory / f"derivatives/reference/{name}/anat/{name}_dseg.nii.gz")
        brain = head.with_data(head.data * compute_brain_mask(head).data)
        masks.append(warp_to_template(brain, select_label_groups(labels, groups)).smooth(LABEL_SIGMA_MM).data)
    return torch.stack(masks).mean(0)


def load_cerebra_source(atlas, table):
    """Return the masks of `NUCLEI` and of the ventricles in the CerebrA array `atlas`."""
    selections = [*(table["name"].str.endswith(name) for name in NUCLEI), table["kind"] == "ventricle"]
    groups = [table["index"][rows].tolist() for rows in selections]
    return select_label_groups(template.load_mask().with_data(atlas), groups).smooth(LABEL_SIGMA_MM).data


def fuse_sources(sources, table):
    """Return the label of the most probable nucleus, and its probability, as arrays.

    `sources` are the results of the three `load_*_source` functions, in the order of the weights.
    """
    weights = torch.tensor([*(weights for _, weights in NUCLEI.values()), CSF_WEIGHTS]).float()
    weights /= weights.sum(1, keepdim=True)
    fused = sum(
        source * weight[:, None, None, None] for source, weight in zip(sources, weights.T, strict=True)
    )
    # The template is symmetric about the middle of its first axis.
    *nuclei, csf = ((fused + fused.flip(1)) / 2).numpy()
    prior = (np.max(nuclei, 0) / (1 - CSF_DISCOUNT * csf)).clip(0, 1)
    prior[prior < MIN_PROBABILITY] = 0
    labels_by_name = table.set_index("name")["index"]
    left, right = (
        labels_by_name[[f"{side}-{name}" for name in NUCLEI]].to_numpy()[np.argmax(nuclei, 0)]
        for side in ("Left", "Right")
    )
    is_left = np.arange(len(prior))[:, None, None] < len(prior) // 2
    return np.where(is_left, left, right) * (prior > 0), prior
