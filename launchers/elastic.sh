#!/usr/bin/env bash
# Train on several nodes, which may leave and come back. Run the same command on each.
#
#     NODES=2:8 RENDEZVOUS=node0:29400 launchers/elastic.sh DATA RUN [flags of `fastnoisy train`]
#
# NODES        the fewest and the most nodes, or one number
# RENDEZVOUS   a port of one of the nodes. That node must stay: pick one that is not preempted
# JOB          a name, if several jobs share the port
# RESTARTS     how often a node restarts its workers; 20 by default. See torchrun.sh for the rest
set -euo pipefail
export PET_NNODES=${NODES:?set NODES, as in NODES=2:8}
# By itself torchrun announces the host's name, which may be `localhost`, or unknown to the other nodes.
addresses=$(python -m fastnoisy.distributed.network "${RENDEZVOUS:?set RENDEZVOUS, as in RENDEZVOUS=node0:29400}")
export PET_RDZV_ENDPOINT=${addresses% *} PET_LOCAL_ADDR=${PET_LOCAL_ADDR:-${addresses#* }}
export PET_RDZV_BACKEND=c10d PET_RDZV_ID=${JOB:-fastnoisy} RESTARTS=${RESTARTS:-20}
# The workers get a store of their own each time. The shared one stays on a node that may have left.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec "$(dirname "$0")/torchrun.sh" "$@"
