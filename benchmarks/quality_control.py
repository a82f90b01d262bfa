"""Measure quality control, head size and the measures of the acquisition, on the public scans.

    python benchmarks/quality_control.py PART DATA_DIR WORK_DIR

DATA_DIR holds the BIDS datasets ixi, oasis, ms and heads. WORK_DIR caches the masks, the transforms and the
results: delete it after a change of the processing. docs/quality.md has the method and the results.
"""

import argparse
import pickle
import shutil
from pathlib import Path, PurePath

import numpy as np
import pandas as pd
import pathology
import torch
from sklearn.metrics import roc_auc_score
from volumes import run_command

from bids_cad.anatomy import template
from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.diffeomorphic import fit_transform
from bids_cad.anatomy.itk import read_transform, write_transform
from bids_cad.anatomy.measurement import measure_scan
from bids_cad.anatomy.skullstrip import compute_brain_mask
from bids_cad.cohort.columns.names import ACQUISITION_COLUMNS
from bids_cad.derivatives.images import write_image
from bids_cad.derivatives.scan import OUTPUT_SUFFIXES, ScanFiles, compute_fingerprint
from bids_cad.derivatives.writing import read_json, read_tsv, write_json, write_text, write_tsv
from bids_cad.errors import BadScanError
from bids_cad.evaluation.baselines import QUALITY_ONLY, predict_baselines
from bids_cad.imaging.nifti import to_volume
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.heads import GAMMA_SHAPE, simulate_scan
from bids_cad.simulate.motion import add_motion
from bids_cad.simulate.participants import Participant

MEASURES = list(ACQUISITION_COLUMNS)
PERTURBED_HEAD_COUNT = 3
ATROPHY_HEAD_COUNT = 1
SHAM_HEAD_COUNT = 60
SHAM_MOTION_MM = 1
# For each sham, the probability that a participant is a case if they moved, and a control if not.
SHAM_AGREEMENTS = (1, 0.9, 0.8)


class Cache:
    """Processes scans, and stores each step's result in `directory` under the scan's name."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "results").mkdir(parents=True, exist_ok=True)

    def register(self, name, head, mask=None):
        """Return the brain mask of `head`, unless `mask` is given, and its transform to the template."""
        mask_path = self.directory / f"{name}_mask.nii.gz"
        transform_path = self.directory / f"{name}_xfm.h5"
        if not transform_path.exists():
            mask = mask or compute_brain_mask(head)
            write_image(mask, mask_path, np.uint8)
            brain = head.with_data(head.data * mask.data)
            write_transform(fit_transform(brain, template.load_brain()), transform_path)
        return head.with_data(to_volume(mask_path).data > 0), read_transform(transform_path, "cpu")

    def measure(self, name, load_head, registered_name=None, mask=None):
        """Return the tables of the scan `load_head()`, with the mask and transform of `registered_name`."""
        path = self.directory / "results" / f"{name}.pickle"
        if not path.exists():
            head = load_head()
            try:
                scan = measure_scan(head, *self.register(registered_name or name, head, mask))
                result = {key: getattr(scan, key) for key in ("volumes", "thickness", "quality", "reasons")}
            except BadScanError as error:
                result = {"volumes": {}, "quality": {}, "reasons": [str(error)]}
            path.write_bytes(pickle.dumps(result))
        return pickle.loads(path.read_bytes())

    def measure_dataset(self, root, pattern="*"):
        """Return the result of each image in the BIDS dataset `root` that matches `pattern`, by name."""
        return {
            name: self.measure(name, lambda path=path: conform_scan(path))
            for name, path in list_scans(root, pattern).items()
        }


def list_scans(root, pattern="*"):
    paths = sorted(root.glob(f"sub-*/anat/{pattern}.nii.gz"))
    return {path.name.removesuffix(".nii.gz"): path for path in paths}


def tabulate(results, key):
    return pd.DataFrame({name: result[key] for name, result in results.items()}).T


def print_checks(title, results):
    passed_count = sum(not result["reasons"] for result in results.values())
    table = tabulate(results, "quality")
    print(f"\n{title}: {passed_count} of {len(results)} pass")
    print((table if len(table) < 30 else table.agg(["min", "median", "max"])).round(3).to_string())
    for name, result in results.items():
        if result["reasons"]:
            print(name, *result["reasons"])


def run_checks(data_directory, cache):
    """Print the quality measures and failures of every dataset in `data_directory` that has scans."""
    for root in sorted(data_directory.iterdir()):
        if results := cache.measure_dataset(root):
            print_checks(root.name, results)


def run_faults(data_directory, cache):
    """Print the same for IXI heads with a simulated mass or with noise. Each is registered again."""
    results = {}
    scans = list(list_scans(data_directory / "ixi").items())[:PERTURBED_HEAD_COUNT]
    for (name, path), offset_mm in zip(scans, pathology.MASS_OFFSETS_MM, strict=True):
        head = conform_scan(path)
        mask = cache.register(name, head)[0]
        heads = {
            "cyst": pathology.add_mass(head, mask, offset_mm, 20, 0.03),
            "tumour": pathology.add_mass(head, mask, offset_mm, 20, 0.4),
            "noise": pathology.add_noise(head, mask, 0.07),
        }
        for fault, faulty_head in heads.items():
            results[f"{name}_{fault}"] = cache.measure(f"{name}_{fault}", lambda x=faulty_head: x, mask=mask)
    print_checks("Simulated faults", results)


def run_head_size(data_directory, cache):
    """Print eTIV against the values that OASIS-1 publishes."""
    volumes_ml = tabulate(cache.measure_dataset(data_directory / "oasis"), "volumes") / 1000
    participants = read_tsv(data_directory / "oasis/participants.tsv").set_index("participant_id")
    table = volumes_ml[["eTIV"]].assign(
        reference=participants["reference_etiv_ml"][
            volumes_ml.index.str.partition("_").get_level_values(0)
        ].to_numpy(),
        brain_and_csf=volumes_ml["Total-Brain"] + volumes_ml["Total-CSF"],
    )
    table["error_percent"] = 100 * (table["eTIV"] / table["reference"] - 1)
    print(table.round(1).to_string(), table["error_percent"].agg(["mean", "std"]).round(1), sep="\n")


def run_atrophy(data_directory, cache):
    """Print how eTIV and the measures change with severe simulated atrophy."""
    config = SimulationConfig(
        sites=1, disease_atrophy=0.4, disease_ventricles=1, age_atrophy=0.04, noise=0.01
    )
    scans = list(list_scans(data_directory / "ixi").items())[:ATROPHY_HEAD_COUNT]
    for index, (name, path) in enumerate([*scans, ("template", None)]):
        values = []
        for severity, years in ((0, 0), (1, 30)):
            participant = Participant(index, name, 60, "F", 0, severity, years, path)
            result = cache.measure(
                f"{name}_atrophy{severity}", lambda x=participant: simulate_scan(x, config)[0]
            )
            volumes = result["volumes"][["eTIV", "Total-Gray-Matter", "Total-Ventricles"]]
            values.append(pd.concat([volumes, pd.Series(result["quality"])[MEASURES]]))
        print(
            name,
            "change in percent:",
            (100 * (values[1] / values[0] - 1)).round(1).to_dict(),
            result["reasons"],
        )


def run_age(data_directory, cache):
    """Print how well the measures of the acquisition tell the older IXI participants from the younger."""
    quality = tabulate(cache.measure_dataset(data_directory / "ixi"), "quality")[MEASURES].reset_index(
        drop=True
    )
    participants = read_tsv(data_directory / "ixi/participants.tsv").sort_values(
        "participant_id", ignore_index=True
    )
    is_older = (participants["age_group"] == "older").to_numpy()
    aucs = []
    for seed in range(10):
        folds = np.random.default_rng(seed).permutation(len(quality)) % 5
        aucs.append(
            roc_auc_score(is_older, predict_baselines(is_older, quality[[]], quality, folds)[QUALITY_ONLY])
        )
    print(f"AUC of {QUALITY_ONLY} for the older half: {np.mean(aucs):.2f}")
    print("Correlation with age:", quality.corrwith(participants["age"]).round(2).to_dict())
    print("SD between heads, in percent:", (100 * quality.std() / quality.mean()).round(1).to_dict())


def write_study(directory, participants, results):
    """Write a processed study with the tables in `results`. The table models read no image."""
    write_tsv(participants, directory / "bids/participants.tsv")
    write_json({"Name": "sham", "BIDSVersion": "1.10.0"}, directory / "bids/dataset_description.json")
    for name, result in zip(participants["participant_id"], results, strict=True):
        files = ScanFiles(directory / "out", PurePath(name, "anat", f"{name}_T1w.nii.gz"))
        for path in [
            directory / "bids" / files.source,
            files.report,
            *(files[key] for key in OUTPUT_SUFFIXES),
        ]:
            write_text(name, path)
        for key in ("volumes", "thickness"):
            write_tsv(result[key].reset_index(), files[key])
        files.write_qc(result["reasons"], result["quality"])
        files.write_record(compute_fingerprint(directory / "bids" / files.source, "torch"))


def run_sham(data_directory, cache):
    """Print the verdicts on diagnoses that follow motion. A moved scan keeps its mask and transform."""
    has_moved = np.arange(SHAM_HEAD_COUNT) % 2 == 0
    results = {}
    for index, (name, path) in enumerate(list(list_scans(data_directory / "ixi").items())[:SHAM_HEAD_COUNT]):
        rng = np.random.default_rng(index)
        motion_mm = SHAM_MOTION_MM * rng.gamma(GAMMA_SHAPE, 1 / GAMMA_SHAPE) if has_moved[index] else 0
        head = conform_scan(path)
        cache.register(name, head)
        head = add_motion(head, motion_mm, rng)
        results[name] = cache.measure(f"{name}_moved" if motion_mm else name, lambda x=head: x, name)
    print_checks("Half with motion", results)
    participants = read_tsv(data_directory / "ixi/participants.tsv").sort_values("participant_id")[
        :SHAM_HEAD_COUNT
    ]
    directory = cache.directory / "sham"
    rows = []
    for seed, agreement in enumerate(SHAM_AGREEMENTS):
        is_case = has_moved == (np.random.default_rng(seed).random(len(results)) < agreement)
        shutil.rmtree(directory, ignore_errors=True)
        table = participants.drop(columns="age_group").assign(group=np.where(is_case, "patient", "control"))
        write_study(directory, table, results.values())
        run_command(
            "bids-cad", directory / "bids", directory / "out", "group", "--models", "svm", "--nprocs", 1
        )
        verdict = read_json(directory / "out/group/main/verdict.json")["models"]["selected"]
        scores = read_tsv(directory / "out/group/main/scores.tsv").set_index("model")
        rows.append(
            {
                "agreement": agreement,
                **scores.loc["selected", ["auc_deconfounded", "auc_deconfounded_low"]],
                QUALITY_ONLY: scores["auc"][QUALITY_ONLY],
                "verdict": verdict["verdict"],
            }
        )
    print(pd.DataFrame(rows).round(2).to_string())


PARTS = {
    "checks": run_checks,
    "faults": run_faults,
    "head-size": run_head_size,
    "atrophy": run_atrophy,
    "age": run_age,
    "sham": run_sham,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    PARTS[args.part](args.data, Cache(args.work))


if __name__ == "__main__":
    main()
