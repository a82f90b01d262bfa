"""`make bench-gpu`: wall times on a GPU, printed as they are measured."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from plain_network import PlainNetwork
from speed.inputs import write_dataset
from speed.measuring import run_in_subprocess

from bids_cad.anatomy import template
from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.diffeomorphic import fit_transform
from bids_cad.anatomy.skullstrip import compute_brain_mask
from bids_cad.classifiers.published import BATCH_SIZE, PublishedCnn
from bids_cad.config import Resources
from bids_cad.execution.workers import WORKER_ENVIRONMENT
from bids_cad.studies.masking.images import StudyImages
from bids_cad.studies.masking.networks import MASKED, NOISY

HEADS = ("aomic1", "aomic2")


def print_result(work, seconds, note=""):
    print(f"| {work} | {seconds:.3g} | {note} |", flush=True)


def measure_calls(function, device, repeat_count):
    """Return the wall time of each of `repeat_count` calls, which follow one call that warms up."""
    durations = []
    for _ in range(repeat_count + 1):
        start = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        durations.append(time.perf_counter() - start)
    return durations[1:]


def measure_command(name, *arguments):
    """Return the wall time of one of the project's commands, from its start to its exit."""
    start = time.perf_counter()
    program = Path(sys.executable).with_name(name)
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{name} exited with code {result.returncode}:\n{result.stderr[-2000:]}")
    return time.perf_counter() - start


def get_head_path(options, label):
    return options.data_directory.absolute() / f"heads/sub-{label}/anat/sub-{label}_T1w.nii.gz"


def benchmark_registration(options, work_directory):
    """Affine and diffeomorphic registration of a 1 mm brain that is on the device already."""
    fixed = template.load_brain(options.device)
    for label in HEADS:
        head = conform_scan(get_head_path(options, label), options.device)
        brain = head.with_data(head.data * compute_brain_mask(head).data)
        durations = measure_calls(partial(fit_transform, brain, fixed), options.device, options.repeats)
        note = f"{min(durations):.3g} to {max(durations):.3g}"
        print_result(f"Registration of {label}", statistics.median(durations), note)


def benchmark_heads(options, work_directory):
    """The whole participant level, start-up and reports included."""
    write_dataset(work_directory / "bids", get_head_path(options, HEADS[0]), options.heads)
    arguments = ["participant", "--device", options.device, "--skip-bids-validation"]
    arguments += ["--nprocs", options.nprocs]
    seconds = measure_command("bids-cad", work_directory / "bids", work_directory / "out", *arguments)
    note = f"{options.heads} heads in {seconds:.0f} s, --nprocs {options.nprocs}"
    print_result("A 1 mm head in a batch", seconds / options.heads, note)


def train_plain_epochs(images, labels, memory_format):
    """Yield after each epoch of plain PyTorch with bfloat16 autocast. `images` are on the device already."""
    network = PlainNetwork().to(images.device, memory_format=memory_format)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-4, fused=True)
    while True:
        for rows in torch.randperm(len(images), device=images.device).split(BATCH_SIZE):
            optimizer.zero_grad()
            with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
                logits = network(images[rows])
            torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels[rows]).backward()
            optimizer.step()
        yield


def benchmark_epoch(options, work_directory):
    """The published network on a training set of whole 1 mm brains. Time does not depend on the values."""
    brain = StudyImages(work_directory, 0, 1).brain
    row_count = round(0.6 * options.participants)
    x = np.random.default_rng(0).standard_normal((row_count, brain.sum()), np.float32)
    labels = np.arange(row_count) % 2 == 0

    def measure_epoch(epochs):
        # The first epoch warms up. The second captures a last batch whose size differs from the others.
        next(epochs)
        seconds = statistics.median(measure_calls(partial(next, epochs), options.device, options.repeats))
        epochs.close()
        return seconds

    model = PublishedCnn(brain[None], np.ones(x.shape[1], bool), 0, options.device)
    seconds = measure_epoch(model.iterate_epochs(x, labels, np.arange(row_count)))
    print_result(f"An epoch on {row_count} scans", seconds)

    images = torch.zeros(row_count, 1, *brain.shape, device=options.device)
    images[:, 0, torch.from_numpy(brain)] = torch.from_numpy(x).to(options.device)
    targets = torch.from_numpy(labels).float().to(options.device)
    torch.backends.cudnn.benchmark = True
    for memory_format in (torch.contiguous_format, torch.channels_last_3d):
        plain_seconds = measure_epoch(train_plain_epochs(images, targets, memory_format))
        note = f"{plain_seconds / seconds:.1f} times ours"
        print_result(f"The same in plain PyTorch, {memory_format}", plain_seconds, note)


def benchmark_study(options, work_directory):
    """The t-masking study of simulated participants, whose scans are processed first."""
    bids_directory = work_directory / "bids"
    output_directory = work_directory / "out"
    design = ["--participants", options.participants, "--sites", 1, "--nprocs", options.nprocs]
    print_result("Simulation, on the CPU", measure_command("bids-cad-simulate", bids_directory, *design))
    common = ["--device", options.device, "--nprocs", options.nprocs, "--skip-bids-validation"]
    seconds = measure_command("bids-cad", bids_directory, output_directory, "participant", *common)
    print_result(f"Processing {options.participants} heads of 2 mm", seconds)
    study = ["--study", "t-masking", "--match", "sex", *options.study_options]
    seconds = measure_command("bids-cad", bids_directory, output_directory, "group", *study, *common)
    trainings = pd.read_csv(output_directory / "group/main/trainings.tsv", sep="\t").dropna(subset="epochs")
    # At a threshold of 0, these two repeat the row of norm_MRI.
    is_copy = trainings["configuration"].isin([MASKED, NOISY]) & (trainings["setting"] == 0)
    epochs = trainings.loc[~is_copy, "epochs"]
    note = f"{len(epochs)} trainings, {(epochs == 0).sum()} with an empty mask; {epochs.sum():.0f} epochs"
    print_result("The t-masking study", seconds, note)


BENCHMARKS = {
    "registration": benchmark_registration,
    "epoch": benchmark_epoch,
    "heads": benchmark_heads,
    "study": benchmark_study,
}


def describe_machine(device):
    name = torch.cuda.get_device_name(device) if device != "cpu" else "CPU"
    return f"{name}, Python {platform.python_version()}, PyTorch {torch.__version__}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds the dataset heads")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--nprocs", type=int, default=Resources().nprocs)
    parser.add_argument("--repeats", type=int, default=7, help="timed registrations and epochs")
    parser.add_argument("--heads", type=int, default=48, help="size of the batch of heads")
    parser.add_argument("--participants", type=int, default=180, help="size of the study")
    parser.add_argument(
        "--study-options",
        nargs=argparse.REMAINDER,
        default=["--study-permutations", "1"],
        help="the remaining arguments go to the study (default: one permutation of the five)",
    )
    options = parser.parse_args()
    # Each benchmark runs in a process of its own, configured as a worker is, which then frees the GPU.
    os.environ.update(WORKER_ENVIRONMENT)
    print(run_in_subprocess(describe_machine, options.device), flush=True)
    print("\n| Work | Wall s | Note |\n|---|---|---|", flush=True)
    for name in options.only:
        with tempfile.TemporaryDirectory() as work_directory:
            run_in_subprocess(BENCHMARKS[name], options, Path(work_directory))


if __name__ == "__main__":
    main()
