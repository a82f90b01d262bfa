"""`make test-faults`: after any fault, the same command produces the files of an uninterrupted run."""

import os
import random
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest
from commands import GROUP, Study, build_command, hash_files, run_command, wait_until

from bids_cad.derivatives.scan import OUTPUT_SUFFIXES, list_report_scans


def list_live_processes(job):
    """Return the processes in the session of `job`, except zombies."""
    processes = []
    for process in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) == job.pid and process.info["status"] != "zombie":
                processes.append(process)
    return processes


def find_busy_worker(job):
    """Return a child of the fork server that has used over 3 s of CPU time, or None."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(job.pid).children():
            for worker in child.children():
                if "forkserver" in str(worker.cmdline()) and worker.cpu_times().user > 3:
                    return worker
    return None


def test_a_run_resumes_after_sigkill_at_any_time(reference, copy_without):
    study = copy_without("001", "002", "003", "004")
    rng = random.Random(0)
    expected_hashes = hash_files(reference.out)
    # A random delay rarely ends during a write, so some of these wait for one.
    wait_functions = [lambda: time.sleep(rng.uniform(0.5, 25))] * 2 + [
        lambda: wait_until(lambda: list(study.out.glob("sub-*/anat/.*.tmp"))),
        lambda: wait_until(lambda: len(list(study.out.glob("sub-*.html"))) > 6),
        lambda: time.sleep(rng.uniform(5, 20)),
        lambda: wait_until(lambda: len(list(study.out.glob(".work/group-*/results/*.pickle"))) > 2),
        lambda: time.sleep(rng.uniform(5, 10)),
        lambda: wait_until(lambda: list(study.out.glob("group/main/*.tsv"))),
        lambda: wait_until(lambda: list(study.out.glob("group/main/figures/*"))),
    ]
    for index, wait_before_kill in enumerate(wait_functions):
        with study.start(*GROUP) as job:
            wait_before_kill()
            assert job.poll() is None, job.stdout.read()
            # A scheduler kills the process group. If only the main process is killed, its workers must exit.
            send_signal = os.kill if index % 2 else os.killpg
            send_signal(job.pid, signal.SIGKILL)
        wait_until(lambda job=job: not list_live_processes(job), 20)
        actual_hashes = hash_files(study.out)
        for participant_directory in study.out.glob("sub-*/"):
            for files in list_report_scans(participant_directory.with_suffix(".html")):
                for name in (files[output].relative_to(study.out).as_posix() for output in OUTPUT_SUFFIXES):
                    assert actual_hashes[name] == expected_hashes[name]
    study.run(*GROUP)
    assert hash_files(study.out) == expected_hashes


def test_a_worker_that_is_killed_is_reported(copy_without):
    with copy_without("001", "002").start("participant") as job:
        wait_until(lambda: find_busy_worker(job)).kill()
        output = job.communicate(timeout=30)[0]
    assert (job.returncode, "lack of memory" in output, "Traceback" in output) == (1, True, False)
    wait_until(lambda: not list_live_processes(job), 10)


@pytest.mark.parametrize("interruption", ["sigint", "sigint at startup", "sigterm"])
def test_an_interruption_stops_the_workers_and_removes_temporary_files(copy_without, interruption):
    study = copy_without("001", "002")
    with study.start("participant") as job:
        if interruption == "sigint at startup":
            wait_until(lambda: len(list_live_processes(job)) > 2)
            time.sleep(0.5)
        else:
            wait_until(lambda: find_busy_worker(job))
        if interruption == "sigterm":
            os.kill(job.pid, signal.SIGTERM)
        else:
            os.killpg(job.pid, signal.SIGINT)
        output = job.communicate(timeout=15)[0]
    assert (job.returncode, "interrupted" in output, "Traceback" in output) == (130, True, False), output
    wait_until(lambda: not list_live_processes(job), 10)
    assert not list(study.out.glob(".work/*"))


def test_a_full_disk_is_reported_and_the_run_resumes_with_more_space(reference, copy_without, tmp_path):
    """A tmpfs in a private mount namespace is enlarged after each failure, until the run succeeds."""
    study = copy_without("001")
    disk = tmp_path / "disk"
    disk.mkdir()
    script = """
        mount -t tmpfs tmpfs "$1" && cp -r "$2" "$1/out" || exit
        disk=$1 out=$2 used=$(df --output=used -k "$1" | tail -1); shift 2
        for free in 0 60 1500 5500 9000 20000 35000 60000 130000 900000; do
            mount -o remount,size=$((used + free))k "$disk"
            "$@" 2>&1; code=$?
            echo "exit $code"
            [ $code != 0 ] || break
        done
        rm -r "$out" && cp -r "$disk/out" "$out"
    """
    command = build_command("bids-cad", study.bids, disk / "out", *GROUP)
    output = run_command("unshare", "-rm", "sh", "-c", script, "sh", disk, study.out, *command).stdout
    *failures, _ = output.split("\nexit 73\n")
    assert len(failures) == output.count("\nexit ") - 1 >= 5, output
    assert all("No space left on device" in text.splitlines()[-1] for text in failures), output
    assert "Traceback" not in output
    assert hash_files(study.out) == hash_files(reference.out)


def test_eight_jobs_share_one_output_directory(reference, copy_without):
    """Several jobs process each of two participants concurrently, and several run the analysis."""
    study = copy_without("001", "002")
    argument_lists = [["participant", "--participant-label", label] for label in ("001", "001", "002", "003")]
    argument_lists += [["participant", "--part", "2/10"], [*GROUP, "--part", "1/2"], GROUP, GROUP]
    jobs = [study.start(*arguments, "--nprocs", 1) for arguments in argument_lists]
    for arguments, job in zip(argument_lists, jobs, strict=True):
        output = job.communicate()[0]
        # A shard uses only the scans that are already processed, which may be too few here.
        assert job.returncode in ((0, 65) if "1/2" in arguments else (0,)), output
    # The reference run used two CPUs, and each of these jobs used one.
    assert hash_files(study.out) == hash_files(reference.out)


def test_only_changed_scans_are_reprocessed_after_the_directories_move(reference, tmp_path):
    study = Study(*(shutil.copytree(path, tmp_path / path.name) for path in (reference.bids, reference.out)))
    shutil.rmtree(study.out / ".work")
    for path in study.bids.rglob("*"):
        os.utime(path)
    output = study.run(*GROUP).stderr
    assert "10 of 10 scans are already finished" in output
    assert "This analysis is already finished" in output

    # Change the gzip header, and keep the size and the modification time.
    scan = next(study.bids.glob("sub-005/anat/*.nii.gz"))
    original_stat = scan.stat()
    data = bytearray(scan.read_bytes())
    data[4] += 1
    scan.write_bytes(data)
    os.utime(scan, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    os.truncate(next(study.out.glob("sub-006/anat/*logjacobian*")), 1000)
    assert "2/2 scans" in study.run("participant").stderr
    changed_paths = {name for name, _ in hash_files(study.out).items() ^ hash_files(reference.out).items()}
    assert changed_paths == {"sub-005/log/sub-005_record.json"}
    assert "other participants, scans or values" in study.run(*GROUP, code=64).stderr
