import pytest
import torch

from bids_cad.anatomy import template
from bids_cad.anatomy.linknet import predict_brain_probability
from bids_cad.anatomy.skullstrip import load_network


@pytest.mark.parametrize(
    ("name", "expected_chunk_means"),
    [
        ("bbox_model", [0.0001, 0.2168, 0.4348, 0.4726, 0.4005, 0.3096, 0.1463, 0.0]),
        ("model", [0.7744, 0.7575, 0.6496, 0.2445, 0.0513, 0.0554, 0.0142, 0.0001]),
    ],
)
def test_the_networks_match_the_deepbet_reference(name, expected_chunk_means):
    """The reference is from deepbet 1.0.2's load_model, on PyTorch 2.13, which could still run it."""
    cube = template.load_head().data[2::3, 14::3, 2::3][:64, :64, :64]
    probability = predict_brain_probability(load_network(name, torch.device("cpu")), cube / cube.max())
    assert probability.reshape(8, -1).mean(1).tolist() == pytest.approx(expected_chunk_means, abs=1e-4)
