# A task that a tiny random model can learn: reply in digits. The benchmark supplies `model`.
steps: 60
envs:
  arithmetic:
    use: arithmetic
    graders:
      digits: {use: "rewards.py:digit_share"}
rollout: {backend: transformers, max_new_tokens: 8, threads: 1}
learner: {lr: 5e-4, threads: 1}
eval: {tasks: 0}
