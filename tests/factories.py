"""Small seeded inputs with a known ground truth."""

import json
from pathlib import PurePath

import numpy as np
import pandas as pd

from bids_cad.anatomy import template
from bids_cad.anatomy.diffeomorphic import fit_transform
from bids_cad.anatomy.measurement import measure_scan
from bids_cad.anatomy.skullstrip import compute_brain_mask
from bids_cad.audit.class_scorers import BinaryScorer
from bids_cad.cli.options import build_parser, build_settings
from bids_cad.cohort.selection import select_scans
from bids_cad.derivatives.scan import OUTPUT_SUFFIXES, V2_OUTPUT_SUFFIXES, ScanFiles, compute_fingerprint
from bids_cad.derivatives.writing import write_text, write_tsv
from bids_cad.splitting import encode_groups
from bids_cad.workflows.group import build_expected_cohort, read_cohort_inputs


def measure_head(head):
    """Skull-strip, register and measure the volume `head` in this process."""
    mask = compute_brain_mask(head)
    return measure_scan(
        head, mask, fit_transform(head.with_data(head.data * mask.data), template.load_brain())
    )


def make_confounds(row_count, rng, sites=3):
    """Return a table of site, age and sex. `sites` is the number of sites, whose mean ages differ."""
    site = np.arange(row_count) % sites
    return pd.DataFrame(
        {
            "site": [f"s{i}" for i in site],
            "age": rng.normal(55 + 5 * site, 8),
            "sex": rng.choice(["F", "M"], row_count),
        }
    )


def make_confounded_features(confounds, rng, count=30):
    """Return `count` features: unit noise, plus a site offset and an age slope of about the same size."""
    site = pd.factorize(confounds["site"])[0]
    age = (confounds["age"].to_numpy()[:, None] - 60) / 10
    offsets = rng.normal(size=(site.max() + 1, count))
    return 10 + rng.normal(size=(len(site), count)) + offsets[site] + age * rng.normal(size=count)


def make_sham_labels(confounds, rng):
    """Return a random diagnosis that depends only on site and age."""
    logit = (confounds["age"] - confounds["age"].mean()) / 10 + np.where(confounds["site"] == "s0", -0.8, 0.4)
    return rng.random(len(confounds)) < 1 / (1 + np.exp(-logit.to_numpy()))


def write_bids_dataset(root, scans, participants=None):
    """Write a dataset with a file for each of `scans`, which are names such as sub-01_ses-2.

    Each file contains its name instead of an image. `participants` is the text of participants.tsv.
    """
    root.mkdir(parents=True, exist_ok=True)
    (root / "dataset_description.json").write_text(json.dumps({"Name": "test", "BIDSVersion": "1.10.0"}))
    for name in scans:
        write_text(name, root / get_scan_path(name))
    if participants is not None:
        (root / "participants.tsv").write_bytes(participants.encode())
    return root


def get_scan_path(name):
    """Return the path of the T1w image of the scan `name`, relative to the BIDS directory."""
    directories = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
    return PurePath(*directories, "anat", f"{name}_T1w.nii.gz")


def write_derivatives(
    bids, output_directory, name, volumes, reasons=(), engine="torch", reused=None, algorithm=None
):
    """Mark the scan `name` as processed, with `volumes` and empty images, which suffice for the table models.

    `reasons` are its quality control failures. The remaining arguments are those of `compute_fingerprint`.
    """
    files = ScanFiles(output_directory, get_scan_path(name))
    for suffix in (V2_OUTPUT_SUFFIXES if algorithm in (1, 2) else OUTPUT_SUFFIXES).values():
        write_text("", files["qc"].with_name(f"{files.name}_{suffix}"))
    if algorithm not in (1, 2):
        write_tsv(pd.DataFrame(columns=["name", "thickness_mm"]), files["thickness"])
    write_tsv(pd.DataFrame({"name": list(volumes), "volume_mm3": list(volumes.values())}), files["volumes"])
    write_text("", files.report)
    files.write_qc(list(reasons), {})
    files.write_record(compute_fingerprint(bids / files.source, engine, reused, algorithm))
    return files


def write_processed_study(root, sites, is_case=None, **processing):
    """Write `root/bids` and `root/out`, with a participant for each entry of `sites` and a planted effect.

    `processing` is passed to `write_derivatives`.
    """
    rng = np.random.default_rng(0)
    if is_case is None:
        is_case = np.arange(len(sites)) % 2 == 0
    table = make_confounds(len(sites), rng).assign(site=sites)
    volumes = make_confounded_features(table, rng, 8) + 1.5 * is_case[:, None]
    names = [f"sub-{i:02}" for i in range(len(sites))]
    table = table.assign(participant_id=names, group=np.where(is_case, "<b>ill</b>", "HC"))
    bids = write_bids_dataset(root / "bids", names, table.to_csv(sep="\t", index=False))
    for name, row in zip(names, volumes, strict=True):
        region_volumes = {f"r{index}": volume for index, volume in enumerate(row)}
        write_derivatives(bids, root / "out", name, {"eTIV": np.nan} | region_volumes, **processing)


def read_cohort_with_options(bids, *options):
    """Return the cohort that `group` would analyse with `options`. As in a dry run, no scan is processed."""
    settings = build_settings(build_parser().parse_args([str(bids), str(bids / "unused"), "group", *options]))
    return build_expected_cohort(select_scans(read_cohort_inputs(settings)))


def make_binary_scorer(labels, weights, confounds=None, groups=None):
    """Return the scorer of `labels` with the given `weights`, in place of the overlap weights."""
    confounds = pd.DataFrame(index=range(len(labels))) if confounds is None else confounds
    scorer = BinaryScorer(labels, confounds, encode_groups(groups, len(labels)))
    vars(scorer)["weights"] = weights
    return scorer
