"""`make test-gpu`: a real GPU gives the CPU's results. With DEVICE=cpu, it rehearses the commands."""

import os
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from commands import Study, run_command
from sklearn.metrics import roc_auc_score
from test_networks import make_maps_with_effect

from bids_cad.classifiers.network import PUBLISHED, Network
from bids_cad.classifiers.published import PublishedCnn
from bids_cad.classifiers.regional import RegionalCnn
from bids_cad.derivatives.scan import iterate_recorded_scans
from bids_cad.imaging.precision import configure_cudnn

DEVICE = os.environ.get("DEVICE", "cuda")
PARTICIPANT_COUNT = int(os.environ.get("PARTICIPANTS", 32))
WORKER_COUNT = int(os.environ.get("WORKERS", 8))
GROUP_OPTIONS = ["group", "--confounds", "eTIV", "--skip-bids-validation"]
MAX_MEDIAN_VOLUME_ERROR = 0.003
requires_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="It cannot be rehearsed on the CPU.")


@dataclass(frozen=True)
class MonitoredRun:
    study: Study
    scheduler_pid: int
    cuda_pids: list[set[int]]
    """For each sample, the processes that had initialized CUDA."""


def find_cuda_pids(root_pid):
    """Return the processes in the tree of `root_pid` that have mapped one of NVIDIA's device files."""
    pids = set()
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(root_pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(OSError):
                if "/dev/nvidia" in Path(f"/proc/{process.pid}/maps").read_text():
                    pids.add(process.pid)
    return pids


def compare_volumes(actual_directory, expected_directory):
    """Return the relative error of each volume (rows) in each scan (columns)."""
    actual, expected = (
        pd.DataFrame({files.name: files.read_volumes() for files in iterate_recorded_scans(directory)})
        for directory in (actual_directory, expected_directory)
    )
    assert set(actual) == set(expected)
    errors = (actual / expected - 1).abs()
    print(
        f"\nVolume error in {errors.shape[1]} scans: median {errors.stack().median():.3%}, "
        f"in the worst scan {errors.median().max():.3%}, largest {errors.max(axis=None):.2%}"
    )
    return errors


def read_probabilities(directory, analysis="main"):
    predictions = pd.read_csv(directory / "group" / analysis / "predictions.tsv", sep="\t")
    return predictions.pivot(index="participant_id", columns="model", values="probability")


@pytest.fixture(scope="module")
def bids_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cuda") / "bids"
    options = ["--sites", 2, "--site-prevalence", 0.2, "--disease-atrophy", 0.25]
    run_command("bids-cad-simulate", directory, "--participants", PARTICIPANT_COUNT, *options)
    return directory


@pytest.fixture(scope="module")
def gpu_run(bids_directory):
    study = Study(bids_directory, bids_directory.with_name("gpu"))
    process = study.start(*GROUP_OPTIONS, "--device", DEVICE, "--nprocs", WORKER_COUNT)
    cuda_pids = []
    while process.poll() is None:
        cuda_pids.append(find_cuda_pids(process.pid))
        time.sleep(0.5)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    print("", *(line for line in output.splitlines() if "Computing on" in line), sep="\n")
    return MonitoredRun(study, process.pid, cuda_pids)


@pytest.fixture(scope="module")
def cpu_study(bids_directory):
    study = Study(bids_directory, bids_directory.with_name("cpu"))
    study.run(*GROUP_OPTIONS, "--device", "cpu")
    return study


def test_the_published_networks_outputs_and_gradients_match_the_cpu():
    torch.manual_seed(0)
    mask = torch.rand(1, 61, 70, 63) < 0.5
    values = torch.randn(6, int(mask.sum()))
    network = Network(PUBLISHED, mask).eval()

    def differentiate(device):
        network.to(device).zero_grad()
        with configure_cudnn(allow_tf32=False):
            features = network.stems(values.to(device))
            features.square().sum().backward()
        gradients = [block.convolution.weight.grad.flatten() for block in network.stems]
        return features.detach().cpu(), torch.cat(gradients).cpu()

    for expected, actual in zip(differentiate("cpu"), differentiate(DEVICE), strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["default", "published"])
def test_a_network_trained_on_the_gpu_scores_the_same_on_the_cpu(name):
    x, labels, brain_mask = make_maps_with_effect(84, 1, (32, 24, 16), np.s_[8:24, 4:20, 4:12], 2)
    train, validation, test = np.split(np.arange(84), [48, 64])
    if name == "default":
        model = RegionalCnn(brain_mask, brain_mask.ravel(), 0, DEVICE).fit(
            x[train], labels[train], np.ones(len(train))
        )
    else:
        model = PublishedCnn(brain_mask, brain_mask.ravel(), 0, DEVICE).fit(x, labels, train, validation)
    gpu_scores = model.decision_function(x[test])
    cpu_scores = pickle.loads(pickle.dumps(model)).decision_function(x[test])
    print(f"\nLargest difference in the {name} network's logits: {np.abs(gpu_scores - cpu_scores).max():.1e}")
    assert roc_auc_score(labels[test], gpu_scores) > 0.9
    np.testing.assert_allclose(gpu_scores, cpu_scores, atol=1e-4)


@requires_cuda
def test_auto_rejects_a_gpu_that_has_no_kernels(tmp_path, bids_directory):
    # Together, these make the driver ignore compiled kernels and refuse to compile others.
    environment = os.environ | {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    options = ["participant", "--participant-label", "001", "--skip-bids-validation"]
    result = Study(bids_directory, tmp_path).run(*options, env=environment)
    print("", *(line for line in result.stderr.splitlines() if "Computing on" in line), sep="\n")
    assert "Computing on the CPU." in result.stderr
    assert "fails with PyTorch" in result.stderr
    assert "1 of 1 scans pass" in result.stdout


@requires_cuda
def test_many_workers_share_the_gpu_and_the_scheduler_opens_no_context(gpu_run):
    assert max(map(len, gpu_run.cuda_pids)) == WORKER_COUNT
    assert gpu_run.scheduler_pid not in set.union(*gpu_run.cuda_pids)


def test_volumes_of_simulated_heads_match_the_cpu(gpu_run, cpu_study):
    errors = compare_volumes(gpu_run.study.out, cpu_study.out)
    assert errors.shape[1] == PARTICIPANT_COUNT
    assert errors.median().max() < MAX_MEDIAN_VOLUME_ERROR


def test_cross_validated_scores_match_the_cpu(gpu_run, cpu_study):
    actual, expected = (
        pd.read_csv(study.out / "group/main/scores.tsv", sep="\t", index_col="model")["auc"]
        for study in (gpu_run.study, cpu_study)
    )
    differences = (read_probabilities(gpu_run.study.out) - read_probabilities(cpu_study.out)).abs()
    summary = {"GPU AUC": actual, "CPU AUC": expected, "median |dp|": differences.median()}
    print(f"\n{pd.DataFrame(summary).round(4)}")
    models = ["svm", "voxel-linear", "cnn"]
    np.testing.assert_allclose(actual[models], expected[models], atol=0.03)
    assert differences[models].median().max() < 0.02


def test_a_model_saved_on_the_gpu_scores_the_same_without_one(gpu_run):
    study = gpu_run.study
    options = ["group", "--model", study.out / "group/main/model", "--skip-bids-validation"]
    study.run(*options, "--analysis", "visible", "--device", DEVICE)
    study.run(*options, "--analysis", "hidden", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    actual = read_probabilities(study.out, "hidden")
    assert actual["cnn"].std() > 0
    pd.testing.assert_frame_equal(actual, read_probabilities(study.out, "visible"), atol=1e-4)


def test_volumes_of_real_heads_match_the_cpu(real_data, tmp_path):
    labels = ["aomic1", "aomic2", "thick"]
    for name, device in (("gpu", DEVICE), ("cpu", "cpu")):
        options = ["--participant-label", *labels, "--device", device, "--skip-bids-validation"]
        Study(real_data / "heads", tmp_path / name).run("participant", *options)
    errors = compare_volumes(tmp_path / "gpu", tmp_path / "cpu")
    assert errors.shape[1] == len(labels)
    assert errors.median().max() < MAX_MEDIAN_VOLUME_ERROR
