"""`make test-install`: the last commit, installed outside the checkout. The container installs a wheel."""

import sys

from commands import ROOT, read_demo_options, run_command


def test_the_demo_runs_when_installed_from_a_git_url(tmp_path):
    def run_installed(name, *arguments):
        return run_command(tmp_path / "venv/bin" / name, *arguments, cwd=tmp_path)

    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    run_installed("pip", "install", "--constraint", ROOT / "requirements.lock", f"git+{ROOT.as_uri()}")
    (site_packages,) = tmp_path.glob("venv/lib/*/site-packages")
    tracked_paths = run_command(
        "git", "ls-tree", "-r", "--name-only", "HEAD", "bids_cad", cwd=ROOT
    ).stdout.splitlines()
    assert [name for name in tracked_paths if not (site_packages / name).is_file()] == []
    run_installed("bids-cad-simulate", "bids", *read_demo_options())
    result = run_installed("bids-cad", "bids", "out", "group", "--confounds", "age", "sex")
    assert "Verdict: signal" in result.stdout
