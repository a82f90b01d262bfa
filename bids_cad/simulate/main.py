"""The entry point of `bids-cad-simulate`."""

import argparse
from collections.abc import Sequence

from bids_cad import __version__
from bids_cad.cli.running import Parser, configure_logging, parse_absolute_path, run_command
from bids_cad.config import Resources
from bids_cad.errors import MissingInputError
from bids_cad.simulate.config import SimulationConfig, format_flag, list_numeric_fields


def build_parser() -> Parser:
    """Return the argument parser, which has an option for each field of `SimulationConfig`."""
    parser = Parser(
        prog="bids-cad-simulate",
        usage="%(prog)s OUTPUT_DIR [options]",
        description="Write a multi-site BIDS dataset of heads with a known disease. Any effect can be 0.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("output_dir", type=parse_absolute_path, metavar="OUTPUT_DIR", help="a new or empty directory")
    add("--version", action="version", version=f"bids-cad-simulate {__version__}")
    add(
        "--from",
        dest="source",
        type=parse_absolute_path,
        metavar="BIDS_DIR",
        help="use these real heads, not the template",
    )
    add("--nprocs", type=int, metavar="N", help="number of CPU cores (default: all available)")
    for field in list_numeric_fields():
        value_type = type(field.default)
        add(
            format_flag(field),
            type=value_type,
            metavar="N" if value_type is int else "X",
            help=f"{field.metadata['help']} (default: {field.default})",
        )
    return parser


def _run_simulation(argv: Sequence[str] | None) -> None:
    options = vars(build_parser().parse_args(argv))
    root = options.pop("output_dir")
    resources = Resources(options.pop("nprocs")) if "nprocs" in options else Resources()
    configure_logging(verbose=False)
    from bids_cad.simulate.dataset import write_dataset
    from bids_cad.simulate.participants import list_source_heads

    if source := options.get("source"):
        if not source.is_dir():
            raise MissingInputError(f"--from: the BIDS directory {source} does not exist.")
        options.setdefault("participants", min(SimulationConfig.participants, len(list_source_heads(source))))
    options.setdefault(
        "sites", min(SimulationConfig.sites, options.get("participants", SimulationConfig.participants))
    )
    config = SimulationConfig(**options)
    write_dataset(root, config, resources)
    print(f"{config.participants * config.visits} simulated scans from {config.sites} sites are in {root}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments `argv`, and return its exit code."""
    return run_command("bids-cad-simulate", lambda: _run_simulation(argv))
