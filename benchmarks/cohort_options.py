"""The cohort that the group level would analyse, for the benchmarks of the image models."""

from collections.abc import Sequence
from pathlib import Path

from bids_cad.cli.options import build_parser, build_settings
from bids_cad.cohort.cohort import Cohort
from bids_cad.cohort.selection import select_scans
from bids_cad.config import AnalysisConfig
from bids_cad.workflows.group import build_expected_cohort, read_cohort_inputs


def build_cohort(
    bids_directory: Path, output_directory: Path, group_options: Sequence[str]
) -> tuple[Cohort, AnalysisConfig]:
    """Return the cohort and the settings for `group_options`. The scans must be processed already."""
    arguments = [str(bids_directory), str(output_directory), "group", *group_options]
    inputs = read_cohort_inputs(build_settings(build_parser().parse_args(arguments)))
    return build_expected_cohort(select_scans(inputs)), inputs.settings.analysis_config
