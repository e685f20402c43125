# Qwen3-30B-A3B with its routing replayed, on two nodes of eight H100s. Checked by estimate, and not run.
extends: gpu-dapo
model: Qwen/Qwen3-30B-A3B
algorithm: {groups_per_step: 32}
rollout: {engines: 1, tensor_parallel: 4, max_staleness: 2}
learner:
  ranks: 12                   # Eight could not hold the optimizer.
  zero_stage: 3
  sequence_parallel: 2
  expert_parallel: 4          # It must divide both the 12 ranks and the 128 experts.
  micro_batch_tokens: 9216    # Half of the longest context.
  replay_routing: true
