# Qwen3-8B on competition maths at 32k tokens, on one node of eight H100s. Checked by estimate, and not run.
extends: gpu-dapo
model: Qwen/Qwen3-8B
algorithm: {groups_per_step: 32}
rollout: {engines: 1, tensor_parallel: 4, max_new_tokens: 30720, max_seq_len: 32768, max_staleness: 2}
learner:
  ranks: 4
  zero_stage: 3
  sequence_parallel: 2        # Unsplit, the longest context leaves a rank little to spare.
  micro_batch_tokens: 16384   # On each rank, so a pair takes 32,768 at once.
