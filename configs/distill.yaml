# SmolLM2-360M-Instruct teaches the 135M model, by scoring each token of the student's own replies. For a CPU.
extends: quickstart
steps: 12
stages:
  distill: {use: distill, teacher: HuggingFaceTB/SmolLM2-360M-Instruct}
algorithm: {group_size: 4, groups_per_step: 8}
rollout: {max_staleness: 0}
eval: {every: 0}
