#!/usr/bin/env bash
# Run a command where local_slurm.py can start its cluster, or say why not and succeed.
#
#     tests/cluster/run.sh python -m pytest tests/cluster/slurm_jobs.py
#
# The command gets its own network, which has only loopback: srun and torchrun listen on every address that there is.
# It also gets its own /etc/hosts and its own process table, so no daemon outlives it.
set -euo pipefail
export PATH=$PATH:/usr/sbin

skip() {
  echo "Skipped the tests under Slurm: $1"
  exit 0
}

for program in munged slurmctld slurmd sbatch ip unshare; do
  command -v "$program" >/dev/null || skip "$program is missing. Run: apt-get install slurm-wlm munge iproute2"
done
((EUID == 0)) || skip "slurmd needs root."
namespaces=(unshare --net --uts --pid --mount-proc --fork --kill-child)
"${namespaces[@]}" ip link set lo up 2>/dev/null || skip "this machine does not allow namespaces."

hosts=$(mktemp)
trap 'rm "$hosts"' EXIT
printf '%s\n' "127.0.0.1 localhost" "127.0.0.11 node1" "127.0.0.12 node2" >"$hosts"
"${namespaces[@]}" bash -s "$hosts" "$@" <<'INSIDE'
set -e
ip link set lo up
# Slurm resolves with AI_ADDRCONFIG, which finds nothing where 127.0.0.1 is the only address.
ip address add 127.0.0.11/8 dev lo
hostname localhost
mount --bind "$1" /etc/hosts
FASTNOISY_TEST_NAMESPACES=yes "${@:2}" </dev/null
INSIDE
