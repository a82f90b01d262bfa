"""Calls to the Python interface and its peers. Each function sets up, and returns the callable to time."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bids_cad.data import DIRECTORY, SPACE
from speed import inputs

MASK = DIRECTORY / "brain_mask.nii.gz"
DEVICE = os.environ.get("DEVICE", "cpu")


def prepare_harmonization(method, count, feature_count):
    """Return a call that fits and applies `method`: a key of `HARMONIZERS`, or the name of a peer."""
    values, confounds, _ = inputs.draw_features(count, feature_count)
    if method == "neuroCombat":
        from neuroCombat import neuroCombat

        return partial(neuroCombat, values.T, confounds, "site", ["sex"], ["age", "eTIV"])
    if method == "neuroHarmonize":
        from neuroHarmonize import harmonizationLearn

        peer_confounds = confounds.rename(columns={"site": "SITE"}).assign(eTIV=confounds["eTIV"] / 1e5)
        return partial(harmonizationLearn, values, peer_confounds, smooth_terms=["age"])
    from bids_cad.harmonization import HARMONIZERS

    return partial(HARMONIZERS[method]().fit_transform, values, confounds)


def prepare_deconfounded_auc(count):
    """Return a call that computes the deconfounded AUC of `count` participants."""
    from bids_cad.audit import deconfounded_auc

    values, confounds, labels = inputs.draw_features(count, 1)
    return partial(deconfounded_auc, labels, values[:, 0], confounds)


def prepare_evaluation(count):
    """Return a call that runs the default `evaluate` on `count` participants."""
    from bids_cad import evaluate

    values, confounds, labels = inputs.draw_features(count, inputs.FEATURE_COUNT)
    return partial(evaluate, values, labels, confounds)


def prepare_scan_workflow(scan, work_directory):
    """Return a call that runs `init_anat_wf` on the image `scan`."""
    from bids_cad.workflows.anat import init_anat_wf

    workflow = init_anat_wf(device=DEVICE)
    workflow.base_dir = tempfile.mkdtemp(dir=work_directory)
    workflow.inputs.inputnode.t1w = scan
    return workflow.run


def prepare_registration(tool, scan, work_directory):
    """Return a call that registers the image `scan` to the template with `tool`."""
    import nibabel as nib
    import registration

    from bids_cad.anatomy import register, template
    from bids_cad.imaging.nifti import to_image

    fixed = work_directory / "template.nii"
    nib.save(to_image(template.load_brain()), fixed)
    if tool == "greedy":
        return partial(registration.fit_greedy, scan, fixed, work_directory)
    return partial(register, scan, fixed, DEVICE)


def prepare_t_map(tool, output_directory, count):
    """Return a call that computes a t-map with `tool`. `count` must be a multiple of 36 scans."""
    paths = sorted(output_directory.glob(f"sub-*/anat/*space-{SPACE}_desc-preproc_T1w.nii.gz"))[:36] * (
        count // 36
    )
    labels = np.arange(len(paths)) % 2
    if tool == "bids-cad":
        from bids_cad.tmask import t_map

        return partial(t_map, paths, labels, mask=MASK, device=DEVICE)
    import pandas as pd
    from nilearn.glm.second_level import SecondLevelModel

    design = pd.DataFrame({"case": labels.astype(float), "mean": 1.0})
    model = SecondLevelModel(mask_img=MASK, smoothing_fwhm=6)
    return lambda: model.fit(paths, design_matrix=design).compute_contrast("case", output_type="stat")


def prepare_epoch(tool, output_directory, count, threshold, work_directory):
    """Return a call that trains the published network for one epoch on `count` scans at 1 mm.

    A warm-up epoch runs first. The mask is |t| >= `threshold`, from a t-test on all the scans.
    """
    import torch

    from bids_cad.classifiers.published import BATCH_SIZE, PublishedCnn
    from bids_cad.derivatives.scan import iterate_recorded_scans
    from bids_cad.studies.masking.images import StudyImages

    scans = sorted(iterate_recorded_scans(output_directory), key=lambda files: files.name)
    images = StudyImages(Path(work_directory), len(scans), 1)
    labels = np.arange(len(scans)) % 2 == 0
    if not images.get_t_map(0).path.exists():
        images.write(scans)
        images.write_t_map(0, np.arange(len(scans)), labels, DEVICE)
    feature_mask = np.abs(images.get_t_map(0)[:][0]) >= threshold

    def iterate_epochs(rows):
        if tool == "bids-cad":
            return PublishedCnn(images.brain[None], feature_mask, 0, DEVICE).iterate_epochs(
                images.normalized, labels, rows
            )
        maps = np.zeros((len(rows), 1, *images.brain.shape), np.float32)
        maps[:, 0, images.brain] = images.normalized[rows] * feature_mask
        return _iterate_plain_epochs(
            *(torch.as_tensor(x, device=DEVICE).float() for x in (maps, labels[rows])), BATCH_SIZE
        )

    next(iterate_epochs(np.arange(2)))
    timed_epochs = iterate_epochs(np.arange(count) % len(scans))
    return lambda: (next(timed_epochs), torch.get_device_module(DEVICE).synchronize())


def _iterate_plain_epochs(maps, labels, batch_size):
    """Yield after each epoch of the plain PyTorch network. `maps` and `labels` are already on the device."""
    import torch
    from plain_network import PlainNetwork

    network = PlainNetwork().to(maps.device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-4)
    while True:
        for rows in torch.randperm(len(maps)).split(batch_size):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(network(maps[rows]), labels[rows]).backward()
            optimizer.step()
        yield
