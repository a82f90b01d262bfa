#!/usr/bin/env bash
# One job of submit.sh: job.sbatch SIF BIDS_DIR OUTPUT_DIR COUNT LEVEL [OPTION...]
# COUNT is the size of the array, or 0. It is given, so that a few failed elements can be submitted again.
set -euo pipefail
sif=$1 bids=$2 out=$3 count=$4
shift 4
[ "$count" = 0 ] || set -- "$@" --part "$SLURM_ARRAY_TASK_ID/$count"

# --containall keeps the host's variables out. These tell bids-cad what the job is allowed.
for name in SLURM_CPUS_PER_TASK SLURM_CPUS_ON_NODE SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU \
    SLURM_MEM_PER_GPU SLURM_GPUS_ON_NODE CUDA_VISIBLE_DEVICES; do
    [ -z "${!name:-}" ] || export "APPTAINERENV_$name=${!name}" "SINGULARITYENV_$name=${!name}"
done
read -ra options <<<"${CUDA_VISIBLE_DEVICES:+--nv} ${CONTAINER_OPTIONS:-}"

# The folders keep their own paths, so that links and messages hold. A mount is given as a line of CSV.
mount() { printf 'type=bind,"source=%s","destination=%s"' "${1//\"/\"\"}" "${1//\"/\"\"}"; }
exec "$(command -v apptainer || echo singularity)" run --containall --no-eval \
    --mount "$(mount "$bids"),ro" --mount "$(mount "$out")" ${options[@]+"${options[@]}"} \
    "$sif" "$bids" "$out" "$@"
