"""Time each feature and its peer. An interrupted run resumes."""

import argparse
import json
import os
from pathlib import Path

from speed.features import BIDS_CAD, FEATURES, Benchmarks
from speed.measuring import Cost


def load_or_measure(path, measure):
    """Return the cost that is stored at `path`. If there is none, call `measure` and store its result."""
    if not path.exists():
        cost = measure()
        path.write_text(json.dumps(cost))
    return Cost(*json.loads(path.read_text()))


def format_number(value):
    """Return `value` with two significant digits, or as an integer from 10 upward."""
    return f"{value:.0f}" if value >= 9.95 else f"{value:#.2g}".rstrip(".")


def main():
    parser = argparse.ArgumentParser("python -m speed", description=__doc__)
    parser.add_argument("data", type=Path, help="holds the datasets heads and miccai")
    parser.add_argument("work_directory", type=Path, help="for the inputs and the results; it needs 10 GB")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=FEATURES)
    args = parser.parse_args()
    benchmarks = Benchmarks(args.data.absolute(), args.work_directory.absolute())
    os.environ.update(OMP_NUM_THREADS="1", ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1", FSLOUTPUTTYPE="NIFTI_GZ")
    for feature in args.only:
        results_directory = benchmarks.work_directory / "results" / feature
        results_directory.mkdir(parents=True, exist_ok=True)
        print(f"\n| {feature} | Tool | CPU s | Wall s | GB | CPU ratio |\n|---|---|---|---|---|---|")
        for work, tool, measure in getattr(benchmarks, f"iterate_{feature}_rows")():
            if not measure:
                print(f"| {work} | {tool} is not installed | | | | |")
                continue
            cost = load_or_measure(results_directory / f"{work} {tool}.json", measure)
            if tool == BIDS_CAD:
                # A peer's row follows that of bids-cad for the same work.
                baseline = cost
                ratio = ""
            else:
                ratio = f"{format_number(cost.cpu_seconds / baseline.cpu_seconds)} times "
            print(f"| {work} | {tool} | {' | '.join(map(format_number, cost))} | {ratio}|", flush=True)


if __name__ == "__main__":
    main()
