#!/usr/bin/env bash
# With .venv active, from a folder that the nodes share: sbatch launch/slurm.sh RECIPE [key=value ...]
# Ten minutes before its time is up the run saves, and the job is queued again to resume it.
#SBATCH --job-name=inflight
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
[ $# -gt 0 ] || { echo "Name a recipe: sbatch launch/slurm.sh RECIPE [key=value ...]" >&2; exit 2; }

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
head=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
address=$head:6379

# This script runs on the first node. The others retry until the head is up.
ray start --head --block --node-ip-address="$head" --port=6379 &
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  srun --nodes=$((SLURM_JOB_NUM_NODES - 1)) --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    --exclude="$SLURMD_NODENAME" ray start --block --address="$address" &
fi
timeout 900 python - "$address" "$SLURM_JOB_NUM_NODES" <<'PYTHON' || { echo "Not every node joined Ray." >&2; exit 1; }
import sys, time, ray
ray.init(address=sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)
PYTHON

RAY_ADDRESS=$address rl train "$@" &
run=$!
out_of_time=
trap 'out_of_time=yes; kill -TERM "$run"' USR1
status=0
wait "$run" || status=$?
if [ -n "$out_of_time" ]; then  # The signal ended the wait, but not the run.
  status=0
  wait "$run" || status=$?
  [ "$status" = 0 ] || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
