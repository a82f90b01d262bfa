"""Write a simulated study as a BIDS dataset, with the ground truth in derivatives/truth."""

import logging
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from nipype import Node, Workflow

from bids_cad import __version__
from bids_cad.config import Resources
from bids_cad.data import SPACE
from bids_cad.derivatives.dataset import BIDS_VERSION, SIMULATOR
from bids_cad.derivatives.writing import read_json, write_json, write_text, write_tsv
from bids_cad.errors import UsageError
from bids_cad.execution import runner
from bids_cad.execution.interfaces import CallableInterface
from bids_cad.execution.scratch import create_scratch_directory
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.follow_up import get_field_strength, simulate_follow_up
from bids_cad.simulate.participants import Participant, draw_participants

log = logging.getLogger(__name__)
TRUTH_DIRECTORY = Path("derivatives/truth")
WHITE_MATTER_INTENSITY = 1000
COLUMN_METADATA = {
    "group": {"Description": "The simulated diagnosis"},
    "site": {"Description": "The simulated scanner"},
    "age": {"Description": "Age", "Units": "year"},
    "days": {"Description": "Time since the first visit", "Units": "day"},
    "cdr": {"Description": "The simulated clinical dementia rating"},
}
README = """\
Simulated T1-weighted scans, written by bids-cad-simulate. The diagnoses and sites are made up, and nothing
here is a finding about real people. derivatives/truth holds the options and each person's true values.
"""


def write_dataset(root: Path, config: SimulationConfig, resources: Resources) -> None:
    """Simulate the study `config` into the directory `root`, within the limits of `resources`.

    Raises:
        UsageError: unless `root` is empty, or contains a simulation of `config`, which is then resumed.
    """
    participants, visits = generate_participants(config)
    options = config.get_numeric_options() | {
        "from": config.source and config.source.name,
        "version": __version__,
    }
    options_path = root / TRUTH_DIRECTORY / "options.json"
    is_occupied = root.exists() and (root.is_file() or any(root.iterdir()))
    if is_occupied and not (
        options_path.exists()
        and SimulationConfig().get_numeric_options() | read_json(options_path) == options
    ):
        raise UsageError(
            f"{root} contains other files, or a simulation with other options. Choose an empty directory."
        )
    write_json(options, options_path)
    if pending := [
        participant
        for participant in participants
        if not all(path.exists() for path in _get_scan_paths(root, participant))
    ]:
        _simulate_scans(root, pending, config, resources)
    else:
        log.info("These scans are already simulated.")
    _write_truth(root, participants)
    write_tables(root, participants, visits, config)


def generate_participants(config: SimulationConfig) -> tuple[list[Participant], pd.DataFrame | None]:
    """Return one `Participant` per scan, and the table of clinical visits if `config.visits` exceeds 1."""
    participants = draw_participants(config)
    return simulate_follow_up(participants, config) if config.visits > 1 else (participants, None)


def _get_scan_paths(root: Path, participant: Participant) -> tuple[Path, Path]:
    """Return the paths of the scan's image and of its ground truth."""
    entities = list(filter(None, [participant.participant_id, participant.session_id]))
    name = "_".join(entities)
    return Path(root, *entities, "anat", f"{name}_T1w.nii.gz"), root / TRUTH_DIRECTORY / entities[
        0
    ] / f"{name}_truth.json"


def _write_scan(
    root: Path, participant: Participant, config: SimulationConfig, write_disease_mask: bool
) -> None:
    from bids_cad.anatomy import template
    from bids_cad.anatomy.region_masks import build_region_mask
    from bids_cad.derivatives.images import write_image
    from bids_cad.simulate.atrophy import MEDIAL_TEMPORAL
    from bids_cad.simulate.heads import simulate_scan

    if write_disease_mask:
        atlas = template.load_atlas()
        labels = build_region_mask(atlas.data, MEDIAL_TEMPORAL) + 2 * template.is_kind(
            atlas.data, "ventricle"
        )
        write_image(
            atlas.with_data(labels),
            root / TRUTH_DIRECTORY / f"space-{SPACE}_desc-disease_dseg.nii.gz",
            np.uint8,
        )
    scan, truth = simulate_scan(participant, config)
    image_path, truth_path = _get_scan_paths(root, participant)
    write_image(
        scan.with_data((WHITE_MATTER_INTENSITY * scan.data).round().clamp(max=2**15 - 1)),
        image_path,
        np.int16,
    )
    write_json(truth, truth_path)


def _simulate_scans(
    root: Path, participants: list[Participant], config: SimulationConfig, resources: Resources
) -> None:
    nodes = []
    for index, participant in enumerate(participants):
        interface = CallableInterface(
            function=partial(
                _write_scan, root, participant, config, write_disease_mask=participant.index == 0
            )
        )
        nodes.append(Node(interface, f"scan{index}", mem_gb=2))
    try:
        with (
            create_scratch_directory(root / ".work") as scratch_directory,
            runner.show_progress(len(participants), "Simulating", "scans") as progress_bar,
        ):
            workflow = Workflow("simulate", str(scratch_directory))
            workflow.add_nodes(nodes)
            runner.run_workflow(
                workflow, resources, root / TRUTH_DIRECTORY, on_finished=lambda _: progress_bar.update()
            )
    finally:
        shutil.rmtree(root / ".work", ignore_errors=True)


def _write_truth(root: Path, participants: list[Participant]) -> None:
    table = pd.DataFrame(participants)[["participant_id", "severity", "subtype"]]
    table["subtype"] = table["subtype"].where(table["severity"] > 0)
    if participants[0].session_id:
        table.insert(1, "session_id", [participant.session_id for participant in participants])
    truth = pd.DataFrame([read_json(_get_scan_paths(root, participant)[1]) for participant in participants])
    sources = [participant.source and participant.source.name for participant in participants]
    write_tsv(table.join(truth).assign(source=sources), root / TRUTH_DIRECTORY / "truth.tsv")
    _write_description(root / TRUTH_DIRECTORY, "True values", "derivative")


def write_tables(
    root: Path, participants: list[Participant], visits: pd.DataFrame | None, config: SimulationConfig
) -> None:
    """Write all files of the raw dataset `root` except the images.

    `participants` and `visits` are the result of `generate_participants`. If there are visits, only their
    table contains the diagnosis.
    """
    table = pd.DataFrame(participants).assign(
        site=[f"site{participant.site + 1}" for participant in participants]
    )
    table["group"] = np.where(table["severity"] > 0, "patient", "control")
    if visits is None:
        _write_table(table[["participant_id", "group", "site", "age", "sex"]], root / "participants.tsv")
    else:
        _write_table(table[["participant_id", "sex"]].drop_duplicates(), root / "participants.tsv")
        _write_table(visits, root / "sourcedata" / "visits.tsv")
        table = table.assign(
            session_id=[participant.session_id for participant in participants], days=table["day"]
        )
        for name, rows in table.groupby("participant_id"):
            _write_table(rows[["session_id", "days", "site", "age"]], root / name / f"{name}_sessions.tsv")
        for participant in participants:
            sidecar = _get_scan_paths(root, participant)[0].with_suffix("").with_suffix(".json")
            write_json({"MagneticFieldStrength": get_field_strength(participant.site, config)}, sidecar)
    write_text(README, root / "README")
    _write_description(root, "A simulated study", "raw")


def _write_table(table: pd.DataFrame, path: Path) -> None:
    write_tsv(table, path)
    if metadata := {name: COLUMN_METADATA[name] for name in table if name in COLUMN_METADATA}:
        write_json(metadata, path.with_suffix(".json"))


def _write_description(directory: Path, name: str, dataset_type: str) -> None:
    provenance = {"BIDSVersion": BIDS_VERSION, "GeneratedBy": [{"Name": SIMULATOR, "Version": __version__}]}
    write_json(
        {"Name": name, "DatasetType": dataset_type, **provenance}, directory / "dataset_description.json"
    )
