#!/usr/bin/env bash
# A job across two network namespaces, so that nothing can reach another node through localhost.
# As root, with .venv active: benchmarks/namespaces.sh [key=value ...]
# It runs in namespaces of its own, which have no route out, and end every process when it does.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $$ = 1 ] || exec unshare --net --pid --mount --fork --mount-proc --kill-child bash benchmarks/namespaces.sh "$@"

mount -t tmpfs none /run
scratch=$(mktemp -d /tmp/ns-XXXX)
python -c "from pathlib import Path; from tests import models; models.save(Path('$scratch/model'))"
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
export HOME=$scratch RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$RANDOM$RANDOM$RANDOM

ip link add end1 type veth peer name end2
for n in 1 2; do
  ip netns add "node$n"
  ip link set "end$n" netns "node$n"
  ip -n "node$n" address add "10.77.0.$n/24" dev "end$n"
  ip -n "node$n" link set "end$n" up
  ip -n "node$n" link set lo up
done
node=(--num-cpus=1 --object-store-memory=200000000)
ip netns exec node1 ray start "${node[@]}" --node-ip-address=10.77.0.1 --resources='{"training": 1}' \
  --head --dashboard-host=10.77.0.1 --temp-dir="$scratch" > /dev/null
ip netns exec node2 ray start "${node[@]}" --node-ip-address=10.77.0.2 --resources='{"sampling": 1}' \
  --address=10.77.0.1:6379 --temp-dir="$scratch/2" > /dev/null

cd benchmarks/workloads
ip netns exec node2 rl submit tiny.yaml --address http://10.77.0.1:8265 model="$scratch/model" steps=10 \
  rollout.resources.sampling=1 learner.resources.training=1 "$@"
grep -o '"text": "[^"]*"' "$scratch/inflight/runs/tiny/events.jsonl"
rm -r "$scratch"
