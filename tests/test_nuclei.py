"""The nuclei, measured on the template itself, where the transform is known."""

import numpy as np
import pytest
import torch

from bids_cad.anatomy import nuclei, template
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.volume import Volume

ZERO_FIELD = Volume(torch.zeros(3, 2, 2, 2), np.eye(4))
IDENTITY = Transform(np.eye(4), ZERO_FIELD, field_first=False)
LABELS = template.load_regions().reset_index().set_index("name")["index"]


def build_grey_matter(scale=1.0):
    """Return fractions of pure grey matter around the nuclei, on a grid that is scaled by `scale`."""
    zones = template.load_zones("nuclei")
    grid = zones.grid.crop(zones.find_bounding_box(6))
    fractions = torch.zeros(3, *grid.shape)
    fractions[1] = 1
    return Volume(fractions, np.diag([scale, scale, scale, 1]) @ grid.affine)


def test_the_prior_is_symmetric_and_each_zone_is_on_its_own_side():
    prior = template.load_nuclei_prior().data
    assert prior.equal(prior.flip(0))
    zones = template.load_zones("nuclei")
    x_mm = zones.grid.build_points("cpu")[0]
    for name in nuclei.NUCLEI:
        assert x_mm[zones.data == LABELS[f"Left-{name}"]].max() < 0
        assert x_mm[zones.data == LABELS[f"Right-{name}"]].min() >= 0


def test_volumes_agree_with_the_labels_and_scale_with_the_head():
    volumes = nuclei.measure_nuclei(build_grey_matter(), IDENTITY)
    labels = nuclei.label_nuclei(build_grey_matter(), IDENTITY).data
    assert len(volumes) == 2 * len(nuclei.NUCLEI)
    np.testing.assert_allclose(
        labels.flatten().long().bincount()[LABELS[volumes.index].tolist()], volumes, 0.05
    )
    to_native = Transform(np.diag([1 / 0.95, 1 / 0.95, 1 / 0.95, 1]), ZERO_FIELD, field_first=False)
    np.testing.assert_allclose(
        nuclei.measure_nuclei(build_grey_matter(0.95), to_native), 0.95**3 * volumes, 0.02
    )


def test_csf_within_a_hippocampus_is_not_counted_even_if_the_warp_misses_it():
    fractions = build_grey_matter()
    before = nuclei.measure_nuclei(fractions, IDENTITY)
    atlas = template.load_atlas().resample(fractions.grid, "nearest")
    is_core = atlas.with_data(atlas.data == LABELS["Left-Hippocampus"]).smooth(1).data > 0.95
    fractions.data[:, is_core] = torch.tensor([[1.0], [0], [0]])
    loss_mm3 = before - nuclei.measure_nuclei(fractions, IDENTITY)
    assert is_core.sum() > 500
    assert loss_mm3.pop("Left-Hippocampus") == pytest.approx(int(is_core.sum()), rel=0.01)
    assert loss_mm3.abs().max() < 1
