"""The inputs of the speed benchmarks. Nothing was tuned on these seeds."""

import json
import os

import numpy as np

SEED = 2027
SITE_COUNT = 12
FEATURE_COUNT = 110


def draw_participants(count, site_count=SITE_COUNT):
    """Return the confounds and labels of `count` participants at `site_count` sites."""
    import pandas as pd

    rng = np.random.default_rng(SEED)
    site = rng.integers(site_count, size=count)
    offsets = site % SITE_COUNT
    table = pd.DataFrame({"site": [f"s{number}" for number in site], "age": rng.normal(55 + offsets, 9)})
    table["sex"] = rng.integers(2, size=count)
    table["eTIV"] = rng.normal(1.45e6 + 1.5e5 * table["sex"], 1.2e5)
    return table, rng.random(count) < 0.2 + 0.04 * offsets


def draw_features(count, feature_count, site_count=SITE_COUNT):
    """Return features with effects of site, age and disease, and their confounds and labels."""
    table, labels = draw_participants(count, site_count)
    rng = np.random.default_rng(SEED + 1)
    values = rng.standard_normal((count, feature_count), np.float32)
    effects = rng.normal(0, 0.3, (site_count + 2, feature_count))
    for row, site, age, label in zip(values, table["site"], table["age"], labels, strict=True):
        row += 10 + effects[int(site[1:])] + effects[-2] * (age - 60) / 10 + effects[-1] * label / 2
    return values, table, labels


def write_tables(directory, count, feature_count=FEATURE_COUNT, site_count=SITE_COUNT):
    """Write participants.tsv, features.tsv and scores.tsv for `count` participants."""
    import pandas as pd

    values, table, labels = draw_features(count, feature_count, site_count)
    ids = pd.Index([f"sub-{number}" for number in range(count)], name="participant_id")
    tables = {
        "participants": table.assign(group=np.where(labels, "patient", "control")),
        "features": pd.DataFrame(values).add_prefix("region"),
        "scores": pd.DataFrame({"probability": 1 / (1 + np.exp(10 - values[:, 0]))}),
    }
    directory.mkdir()
    for name, content in tables.items():
        content.set_axis(ids).to_csv(directory / f"{name}.tsv", sep="\t")


def write_dataset(directory, scan, count=1):
    """Write a BIDS dataset of `count` participants, each with a link to the image `scan`."""
    for number in range(count):
        anat = directory / f"sub-{number}/anat"
        anat.mkdir(parents=True)
        (anat / f"sub-{number}_T1w.nii.gz").symlink_to(scan)
    (directory / "dataset_description.json").write_text(
        json.dumps({"Name": "bench", "BIDSVersion": "1.10.0"})
    )


def write_resampled(path, scan, voxel_mm):
    """Write the image `scan` to `path`, with isotropic voxels of `voxel_mm`."""
    import nibabel as nib
    from nibabel.processing import resample_to_output

    image = nib.load(scan)
    if not np.allclose(image.header.get_zooms(), voxel_mm, atol=0.01):
        image = resample_to_output(image, voxel_mm, order=1)
    nib.save(image, path)


def write_fsl_inputs(directory, scan):
    """Write the bundled template at 2 mm, and `scan` with its axes in the template's order, for FLIRT."""
    import nibabel as nib

    from bids_cad.anatomy import template
    from bids_cad.anatomy.conform import conform_scan
    from bids_cad.anatomy.fsl import build_registration_inputs
    from bids_cad.anatomy.skullstrip import compute_brain_mask
    from bids_cad.imaging.nifti import to_image

    directory.mkdir()
    head = conform_scan(scan)
    images = build_registration_inputs(head, compute_brain_mask(head)) | {"template": template.load_head()}
    for name in ("head", "reference_brain", "reference_head", "reference_mask", "template"):
        nib.save(to_image(images[name]), directory / f"{name}.nii.gz")


def write_copies(directory, bids, output_directory, count):
    """Write a processed study of `count` participants, by repeating those in `bids` and `output_directory`.

    Copies leak between folds, so the study is valid for timing only.
    """
    import pandas as pd

    from bids_cad.derivatives.scan import compute_fingerprint
    from bids_cad.derivatives.writing import write_json, write_text

    table = pd.read_csv(bids / "participants.tsv", sep="\t")
    table = table.iloc[np.arange(count) % len(table)]
    names = [f"sub-{number:05}" for number in range(count)]
    for original_id, copy_id in zip(table["participant_id"], names, strict=True):
        for path in [
            *output_directory.glob(f"{original_id}/*/sub-*"),
            output_directory / f"{original_id}.html",
        ]:
            link = directory / "out" / str(path.relative_to(output_directory)).replace(original_id, copy_id)
            link.parent.mkdir(parents=True, exist_ok=True)
            if not path.name.endswith("_record.json"):
                os.link(path, link)
                continue
            # A duplicate image would be excluded. A processed scan is only hashed, so unique text suffices.
            record = json.loads(path.read_text().replace(original_id, copy_id))
            source = directory / "bids" / record["source"]
            write_text(copy_id, source)
            write_json(record | {"fingerprint": compute_fingerprint(source, "torch")}, link)
    table.assign(participant_id=names).to_csv(directory / "bids/participants.tsv", sep="\t", index=False)
    os.link(bids / "dataset_description.json", directory / "bids/dataset_description.json")
