"""The CUDA path gives the CPU's results: on a GPU if there is one, and otherwise on a fake device."""

import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from fake_cuda import fake_cuda
from sklearn.metrics import roc_auc_score
from test_networks import make_maps_with_effect

from bids_cad.anatomy import template
from bids_cad.anatomy.acquisition import measure_acquisition
from bids_cad.anatomy.appearance import find_white_matter_points, measure_appearance
from bids_cad.anatomy.diffeomorphic import fit_transform
from bids_cad.anatomy.marrow import remove_marrow
from bids_cad.anatomy.transform import Transform
from bids_cad.classifiers import examples, published
from bids_cad.classifiers.regional import RegionalCnn
from bids_cad.execution.workers import IMAGE_MODULES
from bids_cad.imaging.volume import Volume
from bids_cad.tmask.smoothing import Smoother
from bids_cad.tmask.statistic import compute_t_statistic

use_gpu = nullcontext if torch.cuda.is_available() else fake_cuda


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda tensor: tensor + torch.ones(3),
        lambda tensor: tensor.numpy(),
        lambda tensor: torch.ones(3)[tensor.long()],
    ],
)
def test_a_tensor_on_the_wrong_device_raises(invalid_operation):
    with pytest.raises((AssertionError, RuntimeError, TypeError), match=r"device|NumPy"), use_gpu():
        invalid_operation(torch.ones(3, device="cuda"))


def test_the_t_map_matches_the_cpu():
    X, labels, brain_mask = make_maps_with_effect(10, 1)

    def compute_t_map(device):
        smoother = Smoother(np.indices(brain_mask.shape[1:]).sum(0) < 40, np.full(3, 2), device=device)
        batches = (smoother(row.reshape(brain_mask.shape[1:]))[None] for row in X)
        return compute_t_statistic(batches, labels, pd.DataFrame({"age": np.arange(10)}), device)

    with use_gpu():
        actual = compute_t_map("cuda")
    np.testing.assert_allclose(actual, compute_t_map("cpu"), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("max_cache_bytes", [0, 2**30])
def test_both_networks_train_and_run_on_the_gpu(monkeypatch, max_cache_bytes):
    monkeypatch.setattr(examples, "MAX_CACHE_BYTES", {"cuda": max_cache_bytes})
    monkeypatch.setattr(published, "MAX_EPOCHS", 2)
    X, labels, brain_mask = make_maps_with_effect(32, 2, (16, 12, 8), np.s_[4:12, 4:12, :], -2)
    with use_gpu():
        default_cnn = RegionalCnn(brain_mask, brain_mask.ravel(), 0, "cuda").fit(
            X[:16], labels[:16], np.ones(16)
        )
        assert roc_auc_score(labels[16:], default_cnn.decision_function(X[16:])) > 0.9
        published_cnn = published.PublishedCnn(brain_mask, brain_mask.ravel(), 0, "cuda")
        for model in (default_cnn, published_cnn.fit(X, labels, np.arange(12), np.arange(12, 16))):
            assert np.isfinite(model.compute_last_features(X)).all()
            assert model.compute_grad_cam(X, labels).numpy().min() >= 0


@pytest.mark.slow
def test_registration_aligns_images_on_the_gpu():
    fixed = template.load_brain().coarsen(5)
    affine = fixed.affine + np.diag([0.3, 0, 0, 0])
    with use_gpu():
        moving = Volume(fixed.data.to("cuda"), affine)
        gpu_fixed = Volume(fixed.data.to("cuda"), fixed.affine)
        moved = fit_transform(moving, gpu_fixed).warp_volume(moving, gpu_fixed.grid).numpy()
    assert np.corrcoef(moved.ravel(), fixed.numpy().ravel())[0, 1] > 0.98


@pytest.mark.slow
def test_the_quality_measures_and_the_trimmed_mask_match_the_cpu():
    images = [template.load_head().coarsen(3), template.load_mask().coarsen(3)]

    def compute_measures(device):
        head, mask = (Volume(image.data.to(device), image.affine) for image in images)
        identity = Transform(np.eye(4), head.with_data(torch.zeros(3, *head.grid.shape, device=device)))
        return {
            "mask_voxels": int(remove_marrow(head, mask.with_data(mask.data > 0.1)).data.sum()),
            **measure_appearance(head, identity),
            **measure_acquisition(head, find_white_matter_points(identity), identity.matrix),
        }

    with use_gpu():
        actual = compute_measures("cuda")
    assert actual == pytest.approx(compute_measures("cpu"), rel=0.02, abs=1e-3)


@pytest.mark.slow
def test_the_fork_servers_imports_do_not_initialize_cuda():
    script = (
        "import torch; torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None\n"
    )
    subprocess.run([sys.executable, "-c", f"{script}import {', '.join(IMAGE_MODULES)}"], check=True)
