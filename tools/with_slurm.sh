#!/usr/bin/env bash
# Run a command with a temporary one-node Slurm cluster, which listens on loopback only and stops afterwards.
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
#
#   tools/with_slurm.sh COMMAND...
set -euo pipefail
state_directory=$(mktemp -d)
host=$(hostname -s)
chmod 755 "$state_directory"
mkdir "$state_directory/state" "$state_directory/spool"
export SLURM_CONF=$state_directory/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$state_directory/munge.socket
StateSaveLocation=$state_directory/state
SlurmdSpoolDir=$state_directory/spool
SlurmctldPidFile=$state_directory/slurmctld.pid
SlurmdPidFile=$state_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MinJobAge=86400
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=9000
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

daemons=()
stop_daemons() {
    scancel --partition=main || true
    kill "${daemons[@]}"
    wait
    rm -rf "$state_directory"
}
mungekey --create --keyfile "$state_directory/munge.key"
munged --foreground --force --socket "$state_directory/munge.socket" --key-file "$state_directory/munge.key" \
    --pid-file "$state_directory/munge.pid" --seed-file "$state_directory/munge.seed" &>>"$state_directory/log" &
daemons+=($!)
trap stop_daemons EXIT
sleep 1
for daemon in slurmctld slurmd; do
    $daemon -D &>>"$state_directory/log" &
    daemons+=($!)
done
for _ in $(seq 30); do
    [ "$(sinfo --noheader --format=%t 2>/dev/null)" != idle ] || { "$@"; exit; }
    sleep 1
done
cat "$state_directory/log" >&2
echo "Slurm did not start within 30 seconds." >&2
exit 1
