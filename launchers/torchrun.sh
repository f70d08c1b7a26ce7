#!/usr/bin/env bash
# Train on every GPU of this node. After a worker dies, torchrun restarts the job, which resumes from its checkpoint.
#
#     launchers/torchrun.sh DATA RUN [flags of `fastnoisy train`]
#
# NPROC   ranks; one for each GPU by default, and one without a GPU
# RESTARTS   how often to restart; 2 by default
set -euo pipefail
if (($# < 2)); then
  echo "usage: $0 DATA RUN [flags of fastnoisy train]" >&2
  exit 2
fi
ranks=${NPROC:-$(python -c 'import torch; print(max(torch.cuda.device_count(), 1))')}
# A free port, so that several jobs can share a node.
port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
exec python -m torch.distributed.run --nnodes 1 --nproc-per-node "$ranks" --max-restarts "${RESTARTS:-2}" \
  --master-addr 127.0.0.1 --master-port "$port" -m fastnoisy train "$@"
