"""Resource limits, shards, and jobs that share directories. tests/system repeats some with real scans."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from commands import hash_files
from factories import get_scan_path, write_bids_dataset, write_derivatives, write_processed_study
from hypothesis import given
from hypothesis import strategies as st
from nipype.pipeline.plugins.base import PluginBase

from bids_cad import resource_limits
from bids_cad.cohort.scans.discovery import find_scans
from bids_cad.config import Resources, ScanFilter, Settings, Shard
from bids_cad.derivatives.writing import write_atomically, write_text
from bids_cad.errors import CannotWriteError
from bids_cad.evaluation.tasks import Task
from bids_cad.execution.scratch import create_scratch_directory
from bids_cad.execution.tasks import NipypeExecutor, select_shard_tasks
from bids_cad.workflows.participant import init_participant_wf
from bids_cad.workflows.scan_status import find_pending_jobs, resolve_registration_backend

SVM_OPTIONS = ["group", "--models", "svm", "--confounds", "--harmonization", "none"]
GB = 2**30


class GraphOnlyPlugin(PluginBase):
    """Lets `Workflow.run` return the expanded graph without running a node."""

    def run(self, graph, config, updatehash=False):
        pass


@pytest.mark.parametrize(
    ("cgroups", "cgroup_files", "environment", "expected_cpu_count", "expected_memory_gb"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, {}, 64, 512),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 4 * GB}, {}, 3, 4),
        ("0::/job/step", {"job/memory.max": 8 * GB, "job/step/memory.max": "max"}, {}, 64, 8),
        (
            "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
            {
                "memory/memory.limit_in_bytes": 2 * GB,
                "cpu,cpuacct/cpu.cfs_quota_us": 50000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            {},
            1,
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, {"NSLOTS": 4}, 4, 512),
        ("", {}, {"SLURM_CPUS_ON_NODE": 4, "SLURM_MEM_PER_CPU": 1024}, 4, 4),
        ("", {}, {"NSLOTS": 4, "SLURM_GPUS_ON_NODE": 2, "SLURM_MEM_PER_GPU": 3072}, 4, 6),
        ("", {}, {"SLURM_CPUS_ON_NODE": 8, "SLURM_CPUS_PER_TASK": 2, "SLURM_MEM_PER_NODE": 0}, 2, 512),
    ],
)
def test_the_default_resources_are_the_lowest_limits(
    tmp_path, monkeypatch, cgroups, cgroup_files, environment, expected_cpu_count, expected_memory_gb
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if text else "")
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    host_memory = resource_limits.psutil.virtual_memory()._replace(total=512 * GB)
    monkeypatch.setattr(resource_limits.psutil, "virtual_memory", lambda: host_memory)
    assert resource_limits.get_cpu_limit(tmp_path) == expected_cpu_count
    expected_memory_mb = 0.9 * 1024 * expected_memory_gb
    assert resource_limits.get_memory_limit_mb(tmp_path) == pytest.approx(expected_memory_mb, abs=1)


def test_the_resident_memory_limit_is_applied():
    code = "from bids_cad.resource_limits import get_memory_limit_mb; print(get_memory_limit_mb())"
    script = f'ulimit -m 1024000; "$0" -c "{code}"'
    assert subprocess.check_output(["bash", "-c", script, sys.executable], text=True) == "900\n"


def test_the_help_loads_no_heavy_library():
    script = "import sys, bids_cad.cli.main; print({'numpy', 'nipype', 'torch', 'bids'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@given(st.lists(st.tuples(st.integers(-9, 30), st.floats(0, 99)), max_size=30), st.integers(1, 8))
def test_shards_cover_every_task_and_repeat_only_dependencies(task_specs, shard_count):
    tasks = {
        f"t{index}": Task(print, seconds, f"t{dependency}" if 0 <= dependency < index else None)
        for index, (dependency, seconds) in enumerate(task_specs)
    }
    shards = [select_shard_tasks(tasks, Shard(index + 1, shard_count)) for index in range(shard_count)]
    for name in tasks:
        occurrence_count = sum(name in shard for shard in shards)
        is_dependency = any(task.needs == name for task in tasks.values())
        assert occurrence_count >= 1 if is_dependency else occurrence_count == 1
    assert all(task.needs in (None, *shard) for shard in shards for task in shard.values())


@pytest.mark.slow
def test_the_nipype_executor_orders_dependencies_and_caches_results(tmp_path):
    directory = tmp_path / "created"
    tasks = {
        "create": Task(directory.mkdir, 1),
        "check": Task(directory.is_dir, 3, needs="create"),
        "power": Task(partial(pow, 2, 5), 2),
    }
    settings = Settings(tmp_path, tmp_path / "out", resources=Resources(nprocs=2))
    executor = NipypeExecutor(tmp_path / "cache", settings)
    shard_executor = replace(executor, settings=replace(settings, part=Shard(1, 2)))
    assert shard_executor.run(tasks) == {"create": None, "check": True}
    # A second call of mkdir would raise FileExistsError.
    assert executor.run(tasks) == {"create": None, "check": True, "power": 32}


def test_all_scans_of_a_participant_are_in_one_shard(tmp_path, run):
    bids = write_bids_dataset(tmp_path / "bids", ["sub-1_ses-a", "sub-1_ses-b", "sub-2", "sub-3"])
    shards = [
        [scan.subject for scan in find_scans(bids, ScanFilter(), Shard(number, 2))] for number in (1, 2)
    ]
    assert shards == [["1", "1", "3"], ["2"]]
    exit_code, output = run("participant", "--part", "4/4")
    assert (exit_code, "Part 4/4 has no scans" in output, "Using" in output) == (0, True, True)
    assert [run("participant", "--part", text)[0] for text in ("0/4", "5/4", "/4", "1")] == [64] * 4


@pytest.mark.slow
def test_shards_leave_no_task_pending_and_truncated_outputs_are_rewritten(tmp_path, run):
    write_processed_study(tmp_path, ["a"] * 24)
    for part in ("1/2", "2/2"):
        assert f"Part {part} is done" in run(*SVM_OPTIONS, "--part", part)[1]
    assert not (tmp_path / "out/group").exists()
    moved_path = tmp_path.with_name(f"{tmp_path.name} ailleurs é")
    tmp_path.rename(moved_path)
    tmp_path.symlink_to(moved_path)
    exit_code, output = run(*SVM_OPTIONS, "--no-process")
    assert (exit_code, "Analysing" in output, "Verdict" in output) == (0, False, True)
    expected_hashes = hash_files(tmp_path / "out")
    os.truncate(tmp_path / "out/group/main/predictions.tsv", 100)
    assert "Analysing" in run(*SVM_OPTIONS, "--nprocs", 1)[1]
    assert hash_files(tmp_path / "out") == expected_hashes


@pytest.mark.slow
def test_reprocessing_a_scan_during_an_analysis_aborts_it(tmp_path, run, monkeypatch):
    write_processed_study(tmp_path, ["a"] * 24)

    def reprocess_scan_with_fsl(*_):
        write_derivatives(tmp_path / "bids", tmp_path / "out", "sub-03", {"eTIV": 1}, engine="fsl")

    monkeypatch.setattr(NipypeExecutor, "run", reprocess_scan_with_fsl)
    exit_code, output = run(*SVM_OPTIONS)
    assert (exit_code, "Another job changed" in output, (tmp_path / "out/group").exists()) == (1, True, False)
    assert "registered by fsl and torch" in run(*SVM_OPTIONS)[1]
    assert "23 of 24" in run(*SVM_OPTIONS, "--registration", "torch", "--no-process", "--dry-run")[1]


def test_only_the_scratch_directory_of_a_killed_run_is_removed(tmp_path):
    script = "import os, sys, pathlib, bids_cad.execution.scratch as scratch\n"
    script += "with scratch.create_scratch_directory(pathlib.Path(sys.argv[1])): os._exit(0)"
    with create_scratch_directory(tmp_path) as active_directory:
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
        assert len(list(tmp_path.iterdir())) == 2
        with create_scratch_directory(tmp_path) as new_directory:
            assert set(tmp_path.iterdir()) == {active_directory, new_directory}


def test_a_saved_bids_index_is_used_until_it_is_out_of_date(tmp_path, caplog):
    bids = write_bids_dataset(tmp_path / "bids", ["sub-1", "sub-2"])
    selection = ScanFilter(database_dir=tmp_path / "db")
    assert find_scans(bids, selection) == find_scans(bids, ScanFilter())
    assert [scan.subject for scan in find_scans(bids, selection, Shard(2, 2))] == ["2"]
    assert [path.name for path in (tmp_path / "db").iterdir()] == ["layout_index.sqlite"]
    assert not caplog.text
    write_bids_dataset(bids, ["sub-2_run-2"])
    assert get_scan_path("sub-2_run-2") in [scan.path for scan in find_scans(bids, selection)]
    assert "out of date" in caplog.text
    (tmp_path / "db/layout_index.sqlite").write_text("no database")
    assert len(find_scans(bids, selection)) == 3


def test_each_scan_has_its_own_workflow_and_rank_and_precedes_its_report(tmp_path):
    bids = write_bids_dataset(tmp_path / "bids", ["sub-1_ses-a", "sub-1_ses-b", "sub-2"])
    scans = find_scans(bids, ScanFilter())
    settings = resolve_registration_backend(Settings(bids, tmp_path / "out"), scans)
    jobs = find_pending_jobs(settings, scans)[0]
    reports = [jobs[0].files.report, jobs[2].files.report]
    workflow = init_participant_wf(jobs, reports, settings.resources, None)
    workflow.base_dir = str(tmp_path / "work")
    graph = workflow.run(GraphOnlyPlugin())
    assert {
        (node.name, node.rank, Path(node.inputs.t1w)) for node in graph if not node.name.startswith("report")
    } == {
        (name, rank, job.source) for rank, job in enumerate(jobs) for name in ("strip", "register", "measure")
    }
    assert len({node.output_dir() for node in graph}) == 11
    assert sorted(
        (source.name, source.rank, target.name)
        for source, target in graph.edges
        if not hasattr(target, "rank")
    ) == [("measure", 0, "report_0"), ("measure", 1, "report_0"), ("measure", 2, "report_1")]


def test_a_completed_write_cancels_concurrent_writes_of_the_file_without_an_error(tmp_path):
    path = tmp_path / "report.html"
    unrelated_path = tmp_path / "other.html"
    with write_atomically(unrelated_path) as unrelated_temporary:
        unrelated_temporary.write_text("kept")
        with write_atomically(path) as cancelled_temporary:
            cancelled_temporary.write_text("partial")
            write_text("complete", path)
            assert set(tmp_path.iterdir()) == {path, unrelated_temporary}
    contents = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert contents == {path.name: "complete", unrelated_path.name: "kept"}
    with pytest.raises(CannotWriteError), write_atomically(tmp_path / "never written"):
        pass
