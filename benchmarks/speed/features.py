"""The rows of each feature's table: a description of the work, the tool, and a callable that measures it."""

import importlib.util
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean

from bids_cad.config import HARMONIZATIONS
from bids_cad.execution.workers import WORKER_ENVIRONMENT
from speed import calls, inputs
from speed.measuring import Cost, measure_call, measure_command, run_in_subprocess

BIN = Path(sys.executable).parent
BIDS_CAD = "bids-cad"
VOXELS_MM = (0.7, 1, 2)
PARTICIPANT_COUNTS = (40, 400)
ROW_COUNTS = (1000, 10_000)
FEATURE_OPTIONS = ("--features", "features.tsv")
FSL_COMMAND = (
    "bet2 head brain && fast brain && flirt -in brain -ref reference_brain -dof 12 -omat affine"
    " && fnirt --in=head --ref=reference_head --refmask=reference_mask --aff=affine --cout=warp"
    " --config=T1_2_MNI152_2mm && applywarp --in=head --ref=template --warp=warp --out=warped"
)


@dataclass(frozen=True)
class Benchmarks:
    """Has a method `iterate_NAME_rows` for each of `FEATURES`.

    Each yields (work, tool, measure). `measure` returns a `Cost`, or is None if the tool is not installed.
    """

    data_directory: Path
    work_directory: Path

    def ensure_input(self, name, write, *arguments):
        """Return the path of the input `name`, which `write(path, *arguments)` creates if necessary."""
        path = self.work_directory / name
        marker = self.work_directory / f"{name}.complete"
        if not marker.exists():
            shutil.rmtree(path, ignore_errors=True)
            run_in_subprocess(write, path, *arguments)
            marker.touch()
        return path

    def clear_directory(self, name):
        """Delete the subdirectory `name`, and return its path."""
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
        return self.work_directory / name

    def measure_bids_cad(self, *arguments, cores=2, until=None):
        return measure_command(
            BIN / BIDS_CAD, *arguments, "--nprocs", cores, "--device", calls.DEVICE, until=until
        )

    def ensure_head(self, voxel_mm):
        source = self.data_directory / "heads/sub-aomic2/anat/sub-aomic2_T1w.nii.gz"
        return self.ensure_input(f"head-{voxel_mm}.nii.gz", inputs.write_resampled, source, voxel_mm)

    def ensure_tables(self, *shape):
        """Return a directory of tables. `shape` is the number of participants, features and sites."""
        return self.ensure_input(f"tables-{'-'.join(map(str, shape))}", inputs.write_tables, *shape)

    def measure_tables(self, shape, *options):
        output_directory = self.clear_directory("out-tables")
        return self.measure_bids_cad(self.ensure_tables(*shape), output_directory, "group", *options, cores=1)

    def measure_simulation(self, count):
        options = ["--participants", count, "--sites", 2, "--disease-atrophy", 0.25, "--seed", inputs.SEED]
        return measure_command(
            BIN / "bids-cad-simulate", self.clear_directory(f"bids-{count}"), *options, "--nprocs", 2
        )

    def ensure_study(self, count):
        """Return the BIDS and output directories of the feature `batch`, copied to `count` participants."""
        directories = self.work_directory / "bids-40", self.work_directory / "out-40-2"
        if count == 40:
            return directories
        copies = self.ensure_input(f"copies-{count}", inputs.write_copies, *directories, count)
        return copies / "bids", copies / "out"

    def iterate_start_up_rows(self):
        yield "`--help`", BIDS_CAD, partial(measure_command, BIN / BIDS_CAD, "--help")
        for module in ("harmonization import Shrink", "anatomy import register"):
            line = f"from bids_cad.{module}"
            yield f"`{line}`", BIDS_CAD, partial(measure_command, sys.executable, "-c", line)

        def measure_start_up(count):
            bids = self.ensure_input(f"many-{count}", inputs.write_dataset, self.ensure_head(2), count)
            options = ["participant", "--participant-label", 7, "-v"]
            return self.measure_bids_cad(bids, self.clear_directory("out-many"), *options, until="Executing")

        for count in ROW_COUNTS:
            yield (
                f"Until processing starts for one participant of {count:,}",
                BIDS_CAD,
                partial(measure_start_up, count),
            )

    def iterate_scan_rows(self):
        def measure_scan(voxel_mm):
            bids = self.ensure_input(f"one-{voxel_mm}", inputs.write_dataset, self.ensure_head(voxel_mm))
            return self.measure_bids_cad(bids, self.clear_directory("out-one"), "participant", cores=1)

        def measure_fsl():
            return measure_command(
                "sh",
                "-c",
                FSL_COMMAND,
                cwd=self.ensure_input("fsl", inputs.write_fsl_inputs, self.ensure_head(1)),
            )

        @cache
        def measure_concurrently():
            """Repeat bids-cad on the other core while FSL runs, because a machine's speed drifts."""
            self.ensure_head(1)
            with ThreadPoolExecutor(1) as pool:
                fsl_future = pool.submit(measure_fsl)
                costs = [measure_scan(1)]
                while not fsl_future.done():
                    costs.append(measure_scan(1))
            return {BIDS_CAD: Cost(*map(fmean, zip(*costs, strict=True))), "FSL": fsl_future.result()}

        for voxel_mm in VOXELS_MM:
            yield f"Command, {voxel_mm} mm", BIDS_CAD, partial(measure_scan, voxel_mm)
        if shutil.which("fast"):
            for tool in (BIDS_CAD, "FSL"):
                yield "1 mm, side by side", tool, lambda tool=tool: measure_concurrently()[tool]
        else:
            yield "1 mm, side by side", "FSL", None
        for voxel_mm in VOXELS_MM:
            yield (
                f"`init_anat_wf`, {voxel_mm} mm",
                BIDS_CAD,
                lambda voxel_mm=voxel_mm: measure_call(
                    calls.prepare_scan_workflow, self.ensure_head(voxel_mm), self.work_directory
                ),
            )

    def iterate_registration_rows(self):
        def measure_registration(tool, voxel_mm):
            source = self.data_directory / "miccai/sub-1023/anat/sub-1023_T1w.nii.gz"
            scan = self.ensure_input(f"brain-{voxel_mm}.nii.gz", inputs.write_resampled, source, voxel_mm)
            return measure_call(calls.prepare_registration, tool, scan, self.work_directory)

        for voxel_mm in VOXELS_MM:
            yield f"`register`, {voxel_mm} mm", BIDS_CAD, partial(measure_registration, BIDS_CAD, voxel_mm)
            if voxel_mm == 1:
                yield (
                    "`register`, 1 mm",
                    "greedy",
                    _find_module("picsl_greedy") and partial(measure_registration, "greedy", voxel_mm),
                )

    def iterate_batch_rows(self):
        def measure_processing(count, cores):
            return self.measure_bids_cad(
                self.work_directory / f"bids-{count}",
                self.clear_directory(f"out-{count}-{cores}"),
                "participant",
                cores=cores,
            )

        for count in (4, 40):
            yield f"Simulate {count} scans", BIDS_CAD, partial(self.measure_simulation, count)
        for count, cores in ((4, 1), (4, 2), (40, 1), (40, 2)):
            yield (
                f"Process {count} scans, `--nprocs {cores}`",
                BIDS_CAD,
                partial(measure_processing, count, cores),
            )

    def iterate_harmonization_rows(self):
        peers = {"combat": "neuroCombat", "combat-gam": "neuroHarmonize"}
        for count, feature_count in ((1000, 30), (10_000, 30), (100, 200_000), (1000, 200_000)):
            for method in HARMONIZATIONS[1:]:
                work = f"`{method}`, {count:,} x {feature_count:,}"
                yield (
                    work,
                    BIDS_CAD,
                    partial(measure_call, calls.prepare_harmonization, method, count, feature_count),
                )
                # On voxels, neuroHarmonize would take a day.
                if (peer := peers.get(method)) and (feature_count < 1000 or method == "combat"):
                    yield (
                        work,
                        peer,
                        _find_module(peer)
                        and partial(measure_call, calls.prepare_harmonization, peer, count, feature_count),
                    )

    def iterate_audit_rows(self):
        for count in ROW_COUNTS:
            yield (
                f"`deconfounded_auc`, {count:,} participants",
                BIDS_CAD,
                partial(measure_call, calls.prepare_deconfounded_auc, count),
            )
        for count in ROW_COUNTS:
            measure = partial(self.measure_tables, [count], "--predictions", "scores.tsv")
            yield f"`--predictions`, {count:,} participants", BIDS_CAD, measure

    def iterate_dry_run_rows(self):
        for shape in ((2000, 30, 30), (20_000, 30, 300), (500, 1400, 12), (500, 14_000, 12)):
            measure = partial(self.measure_tables, shape, *FEATURE_OPTIONS, "--dry-run")
            yield "{:,} participants, {:,} features, {} sites".format(*shape), BIDS_CAD, measure

    def iterate_tables_rows(self):
        def measure_report(count):
            directories = self.ensure_tables(count), self.work_directory / "out-tables"
            return self.measure_bids_cad(*directories, "group", "--reports-only", cores=1)

        for count in ROW_COUNTS:
            for work, measure in {
                "`--features`": partial(self.measure_tables, [count], *FEATURE_OPTIONS),
                "`--reports-only`": partial(measure_report, count),
                "`evaluate`": partial(measure_call, calls.prepare_evaluation, count),
            }.items():
                yield f"{work}, {count:,} participants", BIDS_CAD, measure

    def iterate_large_table_rows(self):
        measure = partial(self.measure_tables, [50_000], *FEATURE_OPTIONS)
        yield "`--features`, 50,000 participants", BIDS_CAD, measure

    def iterate_t_map_rows(self):
        measure = partial(measure_call, calls.prepare_t_map)
        yield "36 scans", BIDS_CAD, partial(measure, BIDS_CAD, self.ensure_study(40)[1], 36)
        yield (
            "36 scans",
            "nilearn",
            _find_module("nilearn") and partial(measure, "nilearn", self.ensure_study(40)[1], 36),
        )
        yield "360 scans", BIDS_CAD, partial(measure, BIDS_CAD, self.ensure_study(40)[1], 360)

    def iterate_epoch_rows(self):
        def measure(tool, count, threshold):
            # The network is trained only in workers. The peer gets their memory settings too.
            directory = self.work_directory / "epoch"
            directory.mkdir(exist_ok=True)
            original_environment = os.environ.copy()
            os.environ.update(WORKER_ENVIRONMENT)
            try:
                return measure_call(
                    calls.prepare_epoch, tool, self.ensure_study(40)[1], count, threshold, directory
                )
            finally:
                os.environ.clear()
                os.environ.update(original_environment)

        for count, threshold in ((6, 0), (60, 0), (6, 3)):
            for tool in (BIDS_CAD, "PyTorch"):
                work = f"{count} scans, {f'abs(t) >= {threshold}' if threshold else 'whole brain'}"
                yield work, tool, partial(measure, tool, count, threshold)

    def iterate_analysis_rows(self):
        def measure_group(count, name, *options):
            shutil.rmtree(self.ensure_study(count)[1] / "group" / name, ignore_errors=True)
            return self.measure_bids_cad(*self.ensure_study(count), "group", "--analysis", name, *options)

        def measure_reports(count, level):
            return self.measure_bids_cad(*self.ensure_study(count), level, "--reports-only")

        model = self.ensure_study(40)[1] / "group/main/model"
        for count in PARTICIPANT_COUNTS:
            yield (
                f"The default analysis, {count} participants",
                BIDS_CAD,
                partial(measure_group, count, "main"),
            )
            yield (
                f"`--model`, {count} participants",
                BIDS_CAD,
                partial(measure_group, count, "scored", "--model", model),
            )
            for level in ("group", "participant"):
                yield (
                    f"`{level} --reports-only`, {count} participants",
                    BIDS_CAD,
                    partial(measure_reports, count, level),
                )


def _find_module(module):
    return importlib.util.find_spec(module)


# The order matters: the last three use the scans that `batch` processes.
FEATURES = (
    "start_up",
    "scan",
    "registration",
    "harmonization",
    "audit",
    "dry_run",
    "tables",
    "large_table",
    "batch",
    "t_map",
    "epoch",
    "analysis",
)
