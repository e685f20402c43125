# Your own machines, over SSH: ray up launch/ray-cluster.yaml
# They share /shared, which has a checkout after `make setup` in /shared/inflight, and a token in /shared/ray-token.
cluster_name: inflight
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]
auth:
  ssh_user: ubuntu
min_workers: 1
max_workers: 1

head_start_ray_commands:
  - /shared/inflight/.venv/bin/ray stop
  - >-
    . /shared/inflight/.venv/bin/activate; ulimit -n 65536;
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=/shared/ray-token RL_HOME=/shared;
    ray start --head --port=6379 --dashboard-host=192.0.2.10 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - /shared/inflight/.venv/bin/ray stop
  - >-
    . /shared/inflight/.venv/bin/activate; ulimit -n 65536;
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=/shared/ray-token RL_HOME=/shared;
    ray start --address=$RAY_HEAD_IP:6379
