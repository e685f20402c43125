# A small real model learns to answer arithmetic within 16 tokens. A few minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
envs:
  arithmetic:
    use: arithmetic
    graders:
      correct: {use: math}
algorithm: {use: grpo, group_size: 8, groups_per_step: 4}
rollout: {max_new_tokens: 16, max_staleness: 1}
learner: {lr: 2e-5}
eval: {every: 10, tasks: 120}
checkpoint: {every: 10, keep: 1}
