#!/usr/bin/env bash
# Run bids-cad from a SIF on Slurm: a job array for the scans, one for the analysis's trainings if PARTS is
# set, and a last job that writes the results. docs/clusters.md has examples.
#
#   cluster/submit.sh SIF BIDS_DIR OUTPUT_DIR [OPTION...]
#
# The options are bids-cad's, and go to every job. In the environment:
#   SCAN_JOBS          how many jobs share the scans (default: one for each 10 people, up to 1000; 0 for none)
#   PARTS              how many jobs share the trainings, as for --study t-masking (default: 0)
#   SCAN_SBATCH        more options of sbatch for the scans, such as "--time=4:00:00"
#   GROUP_SBATCH       the same for the analysis, such as "--gres=gpu:1"
#   CONTAINER_OPTIONS  more options of `apptainer run`, such as "--bind /opt/fsl --env FSLDIR=/opt/fsl"
set -euo pipefail
if [ $# -lt 3 ] || [ ! -f "$1" ] || [ ! -d "$2" ]; then
    echo "Usage: $0 SIF BIDS_DIR OUTPUT_DIR [OPTION...], where SIF and BIDS_DIR exist." >&2
    exit 64
fi
mkdir -p "$3/logs/slurm"
job=$(dirname "$(realpath "$0")")/job.sbatch
sif=$(realpath "$1") bids=$(realpath "$2") out=$(realpath "$3")
shift 3
people=$(find "$bids" -maxdepth 1 -name 'sub-*' | wc -l)
scan_jobs=${SCAN_JOBS:-$((people > 10000 ? 1000 : (people + 9) / 10))} parts=${PARTS:-0}

# sbatch refuses --mem beside --mem-per-cpu or --mem-per-gpu, and --cpus-per-task beside --cpus-per-gpu.
# So a default is omitted if the user's options, the last argument, set that resource in any form.
format_options() {
    local cpu_count=$1 memory=$2 time_limit=$3 options=" $4"
    [[ $options == *" --cpus-per-"* ]] || options="--cpus-per-task=$cpu_count $options"
    [[ $options =~ \ --mem(-per-[cg]pu)?[=\ ] ]] || options="--mem=$memory $options"
    echo "--time=$time_limit $options"
}
read -ra scan_sbatch <<<"$(format_options 1 4G 2:00:00 "${SCAN_SBATCH:-}")"
read -ra group_sbatch <<<"$(format_options 2 8G 24:00:00 "${GROUP_SBATCH:-}")"
logs=${out//%/%%}/logs/slurm after=

# Each stage waits for the one before by `afterany`: a scan that fails is left out, and stops nothing.
submit() {
    local id
    id=$(sbatch --parsable --export=ALL --job-name="bids-cad-$1" --output="$logs/$1-%j.out" \
        ${after:+"--dependency=afterany:$after"} "${@:2}")
    after=${id%%;*}
    echo "$1: job $after"
}

if [ "$scan_jobs" -gt 0 ]; then
    submit scans "${scan_sbatch[@]}" --array="1-$scan_jobs" \
        "$job" "$sif" "$bids" "$out" "$scan_jobs" participant "$@"
fi
if [ "$parts" -gt 0 ]; then
    submit parts "${group_sbatch[@]}" --array="1-$parts" "$job" "$sif" "$bids" "$out" "$parts" group "$@"
fi
submit group "${group_sbatch[@]}" "$job" "$sif" "$bids" "$out" 0 group --no-process "$@"
