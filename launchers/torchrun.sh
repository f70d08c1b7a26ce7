#!/usr/bin/env bash
# Train on every GPU of this node. After a worker dies, torchrun restarts the job, which resumes from its checkpoint.
#
#     launchers/torchrun.sh DATA RUN [flags of `fastnoisy train`]
#
# SUBCOMMAND doctor, predict or embed, with its own arguments, in place of train
# NPROC      ranks; one for each GPU by default, and one without a GPU
# RESTARTS   how often to restart; 2 by default
# GRACE      seconds that the workers get to save after SIGTERM or SIGUSR1; 120 by default. A scheduler may
#            allow less, as Slurm does with KillWait
#
# The other launchers end here. They describe the cluster in torchrun's PET_* variables.
set -euo pipefail
subcommand=${SUBCOMMAND:-train}
if [[ $subcommand == train ]] && (($# < 2)); then
  echo "usage: $0 DATA RUN [flags of fastnoisy train]" >&2
  exit 2
fi
if [[ -z ${PET_NNODES:-} ]]; then
  # A free port, so that several jobs can share a node.
  PET_MASTER_PORT=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
  export PET_MASTER_PORT PET_MASTER_ADDR=127.0.0.1
fi
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE:-120}
ranks=${NPROC:-$(python -c 'import torch; print(max(torch.cuda.device_count(), 1))')}
exec python -m torch.distributed.run --nproc-per-node "$ranks" --max-restarts "${RESTARTS:-2}" \
  -m fastnoisy "$subcommand" "$@"
