"""`make container` builds the image and its SIF, and names them in IMAGE and SIF."""

import json
import os
import shutil

import pytest
from commands import AS_NOBODY, NOBODY, read_demo_options, run_command

SINGULARITY = shutil.which("apptainer") or shutil.which("singularity")
# Emulates Docker's mounts on a machine without Docker. Arguments: ROOT DATA OUT COMMAND...
CHROOT_SCRIPT = """cd "$0"; mkdir data out
    mount -o bind,ro "$1" data; mount --bind "$2" out; mount -t proc proc proc; mount -t tmpfs dev dev
    cp -a /dev/null /dev/zero /dev/urandom dev; mkdir -m 1777 dev/shm
    shift 2; exec chroot --userspec=12345:12345 --groups=12345 . "$@" """


@pytest.fixture(scope="module")
def directory(world_writable_directory):
    """A directory with a read-only home directory and a copy of the SIF."""
    shutil.copy(os.environ["SIF"], world_writable_directory / "image.sif")
    (world_writable_directory / "home").mkdir(0o555)
    for name in ("data", "out", "fsl out", "engine out"):
        (world_writable_directory / name).mkdir()
        (world_writable_directory / name).chmod(0o777)
    return world_writable_directory


def run_sif(directory, options, *arguments, subcommand="run", code=0):
    """Run unprivileged, without a network: root unshares it, and other users pass the runtime's option."""
    if os.geteuid() == 0:
        user_prefix = ["unshare", "-n", *AS_NOBODY]
        network_options = []
    else:
        user_prefix = []
        network_options = ["--net", "--network", "none"]
    # --unsquash extracts the image, since FUSE is not available on every machine.
    command = [
        *user_prefix,
        SINGULARITY,
        subcommand,
        "--unsquash",
        "--cleanenv",
        *network_options,
        *options,
        directory / "image.sif",
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory / "home")}
    return run_command(*command, *arguments, cwd=directory, env=environment, code=code)


def run_image(bids_directory, output_directory, *arguments):
    """Run without a network, as a user ID that is not in the image's /etc/passwd."""
    if shutil.which("docker") and run_command("docker", "info", code=None).returncode == 0:
        options = [
            "--rm",
            "--network=none",
            "--user=12345:12345",
            f"-v{bids_directory}:/data:ro",
            f"-v{output_directory}:/out",
        ]
        return run_command("docker", "run", *options, os.environ["IMAGE"], *arguments)
    container = run_command("buildah", "from", "--pull-never", os.environ["IMAGE"]).stdout.strip()
    try:
        image = json.loads(run_command("buildah", "inspect", container).stdout)["OCIv1"]["config"]
        root = run_command("buildah", "mount", container).stdout.strip()
        isolation_command = [
            "unshare",
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "sh",
            "-ec",
            CHROOT_SCRIPT,
            root,
        ]
        return run_command(
            *isolation_command,
            bids_directory,
            output_directory,
            "env",
            "-i",
            "HOME=/",
            *image["Env"],
            *image["Entrypoint"],
            *arguments,
        )
    finally:
        run_command("buildah", "rm", container)


@pytest.fixture(scope="module")
def data_bind(directory):
    options = ["--containall", "--bind", f"{directory}/data:/data"]
    run_sif(directory, options, "bids-cad-simulate", "/data", *read_demo_options(), subcommand="exec")
    return f"{directory}/data:/data:ro"


def test_the_demo_runs_from_the_sif_as_the_only_command(directory, data_bind):
    options = ["--containall", "--nv", "--bind", data_bind, "--bind", f"{directory}/out:/out"]
    result = run_sif(directory, options, "/data", "/out", "group", "--confounds", "age", "sex")
    assert "Verdict: signal" in result.stdout
    assert ("No GPU was found" in result.stderr) == (not shutil.which("nvidia-smi"))
    assert "Warning" not in result.stderr
    assert (directory / "out/group/main/report.html").stat().st_uid == (os.geteuid() or NOBODY)


def test_arguments_pass_through_no_shell(directory):
    text = "$(id) `id` 'a' \"b\""
    assert text in run_sif(directory, [], f"/{text}", "/out", "group", code=66).stderr


def test_the_image_runs_as_any_user_and_gives_the_same_results(directory):
    """The container processes one scan, and then runs the whole analysis."""
    output_directory = directory / "engine out"
    ignored = shutil.ignore_patterns("sub-001*", "group")
    shutil.copytree(directory / "out", output_directory, ignore=ignored, dirs_exist_ok=True)
    run_command("chmod", "-R", "a+rwX", output_directory)
    result = run_image(
        directory / "data", output_directory, "/data", "/out", "group", "--confounds", "age", "sex"
    )
    assert "Traceback" not in result.stderr
    assert "Warning" not in result.stderr
    for name in ("group/main/predictions.tsv", "sub-001.html"):
        assert (output_directory / name).read_bytes() == (directory / "out" / name).read_bytes()
    assert (output_directory / "sub-001.html").stat().st_uid == 12345


def test_the_hosts_fsl_runs_when_bound_in_with_a_read_only_home(directory, data_bind):
    """The image's own FSL is used where the host has none."""
    options = ["--home", f"{directory}/home", "--bind", data_bind, "--bind", f"{directory}/fsl out:/out"]
    if fsl := os.environ.get("FSLDIR"):
        options += ["--bind", f"{fsl}:{fsl}:ro", "--env", f"FSLDIR={fsl}"]
    elif os.environ["TARGET"] != "fsl":
        pytest.skip("FSLDIR is not set, and the image has no FSL.")
    arguments = ["/data", "/out", "participant", "--participant-label", "002", "--registration", "fsl"]
    assert "1 of 1 scans pass" in run_sif(directory, options, *arguments).stdout
    assert "FNIRT" in (directory / "fsl out/logs/CITATION.md").read_text()
