"""The tissues, volumes and thickness are the same on a GPU, or on its stand-in, as on the CPU."""

import numpy as np
import pandas as pd
import pytest
import torch
from test_gpu import use_gpu

from bids_cad.anatomy import template
from bids_cad.anatomy.spatial import normalize_segmentation
from bids_cad.anatomy.thickness import measure_thickness
from bids_cad.anatomy.tissues import segment_tissues
from bids_cad.anatomy.transform import Transform
from bids_cad.anatomy.volumes import build_native_atlas, measure_volumes
from bids_cad.imaging.volume import Volume


def measure_template(device):
    head = template.load_head(device).coarsen(2)
    mask = head.with_data(template.load_mask(device).resample(head.grid, "nearest").data > 0)
    to_template = Transform(np.eye(4), Volume(torch.zeros(3, 3, 3, 3, device=device), np.eye(4)))
    to_native = to_template.compute_inverse()
    segmentation = segment_tissues(head, mask, to_template)
    volumes = measure_volumes(segmentation, normalize_segmentation(segmentation, to_template), to_native, 1)
    atlas = build_native_atlas(segmentation.fractions, to_native)
    return pd.concat([volumes, measure_thickness(segmentation, to_native)]), atlas.numpy()


@pytest.mark.slow
def test_the_measurements_match_the_cpu():
    with use_gpu():
        measures, atlas = measure_template("cuda")
    expected_measures, expected_atlas = measure_template("cpu")
    pd.testing.assert_series_equal(measures, expected_measures, rtol=0.005, atol=0.01)
    assert (atlas != expected_atlas).mean() < 1e-4
