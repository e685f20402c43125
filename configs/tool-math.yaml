# Long sums with a calculator, by LoRA on one or two GPUs. The other agents' recipes extend this one.
model: Qwen/Qwen3-4B-Instruct-2507
steps: 200
algorithm: {use: async_grpo, group_size: 8, groups_per_step: 16}
rollout: {max_new_tokens: 512, max_seq_len: 8192, max_staleness: 4}
learner: {lr: 1e-5, lora: {rank: 32}, activation_checkpointing: true}
eval: {every: 25}
checkpoint: {every: 25}
episodes: {format: compact}
envs:
  tool_math:
    use: tool_math
    max_turns: 6
    graders:
      correct: {use: math}
