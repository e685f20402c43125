# From the checkout's root: docker build -f launch/Dockerfile -t inflight:0.1.0 .
# DeepSpeed looks for nvcc, and Triton needs a C compiler and Python's headers, so this is the devel image.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# KubeRay's health probes call wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates make python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/inflight
COPY . .
RUN PIP_NO_CACHE_DIR=1 make setup DEVICE=gpu
ENV PATH=/opt/inflight/.venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0

USER ubuntu
WORKDIR /home/ubuntu
CMD ["rl", "--help"]
