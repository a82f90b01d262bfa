"""The workflow that processes one scan. The command runs it, and other pipelines can embed it."""

from collections.abc import Callable
from functools import partial

from nipype import IdentityInterface, Node
from niworkflows.engine.workflows import LiterateWorkflow

from bids_cad.config import ENGINES, Resources, check_choice
from bids_cad.derivatives.scan import ALGORITHM_VERSION
from bids_cad.reports.citation import Origins, render_participant_methods
from bids_cad.workflows.interfaces import OUTPUT_NAMES, Measure, Register, SkullStrip

SCAN_GB = 2.5


def init_anat_wf(
    registration: str = "torch", device: str = "auto", omp_nthreads: int = 1, name: str = "anat_wf"
) -> LiterateWorkflow:
    """Build a workflow that skull-strips, registers and measures the scan `inputnode.t1w`.

    The fields of `outputnode` are files in Nipype's work directory, and the boolean `passed`. The workflow's
    `__desc__` is a methods paragraph, which a parent `LiterateWorkflow` includes in `visit_desc()`.

    Args:
        registration: the registration engine, "torch" or "fsl".
        device: "auto", "cpu" or "cuda".
        omp_nthreads: the maximum number of threads of each node.
        name: the name of the workflow.
    """
    check_choice("registration", registration, ENGINES)
    resources = Resources(nprocs=omp_nthreads, omp_nthreads=omp_nthreads, device=device)
    create_node = partial(Node, n_procs=resources.threads, mem_gb=SCAN_GB)
    workflow = LiterateWorkflow(name)
    workflow.__desc__ = render_participant_methods(
        Origins(1, [registration], dict.fromkeys(("t1w", "mask", "GM"), 0), ALGORITHM_VERSION)
    )
    output_fields = [*OUTPUT_NAMES, "passed"]
    inputnode = Node(IdentityInterface(["t1w"]), "inputnode")
    outputnode = Node(IdentityInterface(output_fields), "outputnode")
    strip = create_node(SkullStrip(device=device), "strip")
    measure = create_node(Measure(engine=registration, device=device), "measure")
    if registration == "fsl":
        registration_input, registration_output = _add_fsl_registration(workflow, create_node, device)
    else:
        registration_input = registration_output = create_node(Register(device=device), "register")
    workflow.connect(
        [
            *((inputnode, node, [("t1w", "t1w")]) for node in (strip, registration_input, measure)),
            *((strip, node, [("mask", "mask")]) for node in (registration_input, measure)),
            (registration_output, measure, [("transform", "transform")]),
            (measure, outputnode, [(field, field) for field in output_fields]),
        ]
    )
    return workflow


def _add_fsl_registration(
    workflow: LiterateWorkflow, create_node: Callable[..., Node], device: str
) -> tuple[Node, Node]:
    """Return the node with the inputs `t1w` and `mask`, and the node with the output `transform`."""
    from bids_cad.workflows import fsl

    fsl.require_fsl()
    prepare = create_node(fsl.PrepareForFsl(device=device), "prepare")
    flirt = create_node(fsl.Flirt(dof=12), "flirt")
    fnirt = create_node(fsl.Fnirt(config_file=fsl.FNIRT_CONFIG, field_file=True), "fnirt")
    convert = create_node(fsl.FnirtToItk(), "convert")
    fnirt_images = [("head", "in_file"), ("reference_head", "ref_file"), ("reference_mask", "refmask_file")]
    workflow.connect(
        [
            (prepare, flirt, [("brain", "in_file"), ("reference_brain", "reference")]),
            (prepare, fnirt, fnirt_images),
            (flirt, fnirt, [("out_matrix_file", "affine_file")]),
            (prepare, convert, [("head", "head")]),
            (flirt, convert, [("out_matrix_file", "matrix")]),
            (fnirt, convert, [("field_file", "field")]),
        ]
    )
    return prepare, convert
