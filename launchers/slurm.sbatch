#!/usr/bin/env bash
# Train under Slurm. At the time limit and on preemption, the job saves and is requeued. Submit it from the checkout:
#
#     sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 launchers/slurm.sbatch DATA RUN [flags of `fastnoisy train`]
#
# LAUNCHERS   the folder that has elastic.sh, if you submit from elsewhere: Slurm runs a copy of this file
# PORT        the rendezvous's port on the first node; 29400 by default
# REQUEUES    how often the job may requeue itself; 100 by default. See torchrun.sh for the rest
#SBATCH --job-name=fastnoisy
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -euo pipefail
# The last task of an array has the whole array's number.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# The warning reaches this shell alone, and only while it waits. scancel passes it on to the job's steps.
warned=
trap 'warned=yes; scancel --signal=USR1 "$job" || true' USR1
# When Slurm ends the job, it sends SIGTERM to the steps too. Outlive them, so that they have KillWait to save.
trap : TERM

# Slurm's name for a node need not be one that DNS knows.
[[ $(scontrol show node "$SLURMD_NODENAME") =~ NodeAddr=([^[:space:]]+) ]] && address=${BASH_REMATCH[1]}
address=${address:-$SLURMD_NODENAME}
[[ $address == *:* ]] && address="[$address]"
export NODES=$SLURM_JOB_NUM_NODES RENDEZVOUS=$address:${PORT:-29400} JOB=$SLURM_JOB_ID RESTARTS=${RESTARTS:-2}

srun --cpu-bind=none "${LAUNCHERS:-$SLURM_SUBMIT_DIR/launchers}/elastic.sh" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
  wait "$step" || true
done
status=0
wait "$step" || status=$?
((status)) || exit 0

# A job that is no longer RUNNING was cancelled, or Slurm is requeueing it already.
read -r state preempted_at < <(squeue --noheader --jobs "$job" --Format State,PreemptTime)
# Under a GraceTime, preemption signals only the steps, and Slurm 22.05 counts a job that then exits as FAILED.
if [[ $state == RUNNING && (-n $warned || $preempted_at != N/A) ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < ${REQUEUES:-100})); then
    scontrol requeue "$job"
  else
    echo "This job has been requeued ${SLURM_RESTART_COUNT:-0} times. Submit it again to resume, or raise REQUEUES." >&2
  fi
fi
exit "$status"
