"""Measure the accuracy of the volumes and the cortical thickness.

    python benchmarks/volumes.py DATA_DIR OUTPUT_DIR [--sections SECTION...]

It runs only the installed commands. docs/measurements.md has the method and the results.
"""

import argparse
import functools
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scan_outputs import compute_percent_difference, copy_participants, read_labels, read_table, run_command

from bids_cad.anatomy import template
from bids_cad.imaging.nifti import to_image, to_volume

# The right and the left label.
MANUAL_LABELS = {
    "Hippocampus": (47, 48),
    "Amygdala": (31, 32),
    "Thalamus": (59, 60),
    "Caudate": (36, 37),
    "Putamen": (57, 58),
    "Pallidum": (55, 56),
    "Lateral-Ventricle": (51, 52),
}
# Eight of the 16 participants, two of them with a rescan.
TUNING_PARTICIPANTS = ["1000", "1003", "1023", "1007", "1010", "1013", "1018", "1038", "1113", "1122"]
MICCAI_RESCANS = [("1003", "1023"), ("1004", "1024"), ("1018", "1038"), ("1019", "1039")]
REAL_HEADS = ["sub-aomic1", "sub-aomic2"]
PERTURBED_HEAD = "sub-aomic1"
NOISE_STD = 0.07


def process_dataset(args, bids_directory, name):
    """Run the participant level, and return its output directory."""
    output_directory = args.output / name
    options = ["--registration", args.registration, "--nprocs", args.nprocs]
    run_command("bids-cad", bids_directory, output_directory, "participant", *options)
    return output_directory


def compare_with_manual_labels(args):
    """Return the mean Dice coefficient and the correlation of the volumes, for each half of MICCAI."""
    output_directory = process_dataset(args, args.data / "miccai", "miccai")
    atlas_labels = template.load_regions().reset_index().set_index("name")["index"]
    rows = []
    for name, volumes in read_table(output_directory, "volumes").iterrows():
        stem = f"sub-{name}/anat/sub-{name}"
        measured = read_labels(output_directory / f"{stem}_atlas-CerebrA_dseg.nii.gz")
        manual = read_labels(args.data / f"miccai/derivatives/manual/{stem}_dseg.nii.gz")
        for region, manual_labels in MANUAL_LABELS.items():
            names = [f"Right-{region}", f"Left-{region}"]
            pairs = [
                (measured == label, manual == manual_label)
                for label, manual_label in zip(atlas_labels[names], manual_labels, strict=True)
            ]
            rows.append(
                {
                    "half": "tuning" if name in TUNING_PARTICIPANTS else "held out",
                    "region": region,
                    "dice": np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]),
                    "measured": volumes[names].sum(),
                    "manual": sum(mask.sum() for _, mask in pairs),
                }
            )
    groups = pd.DataFrame(rows).groupby(["region", "half"], sort=False)
    correlations = groups.apply(lambda group: group["measured"].corr(group["manual"]))
    table = pd.concat({"dice": groups["dice"].mean().unstack(), "r": correlations.unstack()}, axis=1)
    table.loc["mean"] = table.mean()
    return table


def compare_scans(output_directory, pairs):
    """Return the absolute differences in percent between the scans of each of `pairs`."""
    volumes = read_table(output_directory, "volumes")
    thickness = read_table(output_directory, "thickness")
    rows = {}
    for first, second in pairs:
        difference = compute_percent_difference(volumes.loc[first], volumes.loc[second]).abs()
        thickness_difference = compute_percent_difference(thickness.loc[first], thickness.loc[second])
        rows[second] = {
            "median_region": difference[template.load_regions()["name"]].median(),
            "grey_matter": difference["Total-Gray-Matter"],
            "hippocampus": difference.filter(like="Hippocampus").mean(),
            "amygdala": difference.filter(like="Amygdala").mean(),
            "median_thickness": thickness_difference.abs().median(),
        }
    return pd.DataFrame(rows).T


def compare_rescans(args):
    """Return the mean differences between two scans of one participant, in OASIS and in MICCAI."""
    names = [path.name.removeprefix("sub-") for path in sorted(args.data.glob("oasis/sub-*"))]
    pairs = {"oasis": [(f"{name}_run-1", f"{name}_run-2") for name in names], "miccai": MICCAI_RESCANS}
    return pd.DataFrame(
        {
            name: compare_scans(process_dataset(args, args.data / name, name), pairs[name]).mean()
            for name in pairs
        }
    ).T


def compare_perturbations(args):
    """Return the differences that noise, a gamma and larger voxels make to one head."""
    bids_directory = args.output / "perturbed-bids"
    copy_participants(args.data / "heads", [PERTURBED_HEAD], bids_directory)
    head = to_volume(bids_directory / f"{PERTURBED_HEAD}/anat/{PERTURBED_HEAD}_T1w.nii.gz")
    labels = to_volume(
        args.data / f"heads/derivatives/reference/{PERTURBED_HEAD}/anat/{PERTURBED_HEAD}_dseg.nii.gz"
    )
    values = head.numpy()
    white_intensity = np.median(values[np.isin(labels.resample(head.grid, "nearest").numpy(), (2, 41))])
    real, imaginary = np.random.default_rng(0).normal(0, NOISE_STD * white_intensity, (2, *values.shape))
    variants = {
        "noise": head.with_data(np.hypot(values + real, imaginary)),
        "gammalow": head.with_data(values**0.7),
        "gammahigh": head.with_data(values**1.4),
        "coarse": head.coarsen(1.5),
    }
    for name, variant in variants.items():
        path = bids_directory / f"sub-{name}/anat/sub-{name}_T1w.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.save(to_image(variant), path)
    pairs = [(PERTURBED_HEAD.removeprefix("sub-"), name) for name in variants]
    return compare_scans(process_dataset(args, bids_directory, "perturbed"), pairs)


def compare_lesions(args):
    """Return how the voxels of a patient's consensus lesion mask are classified."""
    bids_directory = args.output / "ms-bids"
    copy_participants(args.data / "ms", ["sub-19"], bids_directory)
    (bids_directory / "sub-19/anat/sub-19_ce-gad_T1w.nii.gz").unlink()
    directory = process_dataset(args, bids_directory, "ms") / "sub-19/anat"
    manual = read_labels(args.data / "ms/derivatives/manual/sub-19/anat/sub-19_desc-lesion_mask.nii.gz") > 0
    grey_matter = read_labels(directory / "sub-19_label-GM_probseg.nii.gz")
    lesions = read_labels(directory / "sub-19_label-L_probseg.nii.gz")
    return pd.Series(
        {
            "counted_as_grey_matter": grey_matter[manual].mean(),
            "sensitivity": lesions[manual].mean(),
            "precision": lesions[manual].sum() / lesions.sum(),
        }
    )


def compare_thickness(args):
    """Return the relation of the thickness to age in IXI, and to the values of ANTs in OASIS."""
    ixi = read_table(process_dataset(args, args.data / "ixi", "ixi"), "thickness").add_prefix("sub-", axis=0)
    age = pd.read_csv(args.data / "ixi/participants.tsv", sep="\t", index_col=0)["age"][ixi.index]
    oasis = read_table(process_dataset(args, args.data / "oasis", "oasis"), "thickness")
    oasis = (
        oasis.groupby(oasis.index.str[:4]).mean().rename(columns=lambda name: name.lower().replace("-", "."))
    )
    ants = pd.read_csv(args.data / "tables/oasis1/antsThickness.csv", index_col=0)
    ants = ants.rename(index=lambda name: name[:13]).loc["OAS1_" + oasis.index + "_MR1", oasis.columns]
    ants.index = oasis.index
    return pd.Series(
        {
            "ixi_scans": len(ixi),
            "ixi_age_r": ixi.mean(axis=1).corr(age),
            "ixi_mm_per_decade": 10 * np.polyfit(age, ixi.mean(axis=1), 1)[0],
            "oasis_mean_mm": oasis.mean(axis=None),
            "ants_mean_mm": ants.mean(axis=None),
            "ants_r_over_participants": oasis.mean(axis=1).corr(ants.mean(axis=1)),
            "ants_r_over_regions": oasis.corrwith(ants, axis=1).mean(),
        }
    )


def measure_recovered_loss(args, source):
    """Simulate the same patients with each of `args.losses`, and regress their measured loss on the true one.

    `source` is "real" or "template". The amygdala's true loss is that of the medial temporal lobe.
    """
    options = ["--participants", 4]
    if source == "real":
        copy_participants(args.data / "heads", REAL_HEADS, args.output / "heads")
        options = ["--from", args.output / "heads", "--participants", len(REAL_HEADS)]
    options += ["--sites", 1, "--site-prevalence", 0, "--prevalence", 1]
    options += ["--disease-spread", 0, "--disease-ventricles", 0]
    truths = []
    volumes = []
    for loss in args.losses:
        bids_directory = args.output / f"{source}-bids-{loss}"
        run_command("bids-cad-simulate", bids_directory, *options, "--disease-atrophy", loss)
        truths.append(pd.read_csv(bids_directory / "derivatives/truth/truth.tsv", sep="\t"))
        volumes.append(read_table(process_dataset(args, bids_directory, f"{source}-{loss}"), "volumes"))

    def compute_losses(tables, pattern):
        values = np.array([table.filter(regex=pattern).sum(axis=1) for table in tables])
        return (1 - values / values[0]).T

    result = {"max_etiv_percent": 100 * abs(compute_losses(volumes, "^eTIV$")).max()}
    for region, column in (("Hippocampus", "hippocampus_mm3"), ("Amygdala", "medial_temporal_mm3")):
        pairs = zip(compute_losses(truths, column), compute_losses(volumes, region), strict=True)
        slopes = [np.polyfit(true_loss, measured_loss, 1)[0] for true_loss, measured_loss in pairs]
        result |= {f"{region}_slope": np.mean(slopes), f"{region}_min_slope": min(slopes)}
    return pd.Series(result)


SECTIONS = {
    "labels": compare_with_manual_labels,
    "rescans": compare_rescans,
    "perturbations": compare_perturbations,
    "lesions": compare_lesions,
    "thickness": compare_thickness,
    "real-loss": functools.partial(measure_recovered_loss, source="real"),
    "template-loss": functools.partial(measure_recovered_loss, source="template"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--losses", nargs="+", type=float, default=[0, 0.05, 0.1, 0.2])
    parser.add_argument("--registration", default="torch")
    parser.add_argument("--nprocs", type=int, default=1)
    args = parser.parse_args()
    for name in args.sections:
        print(f"\n{name}\n{SECTIONS[name](args).round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
