# DeepSeek-R1's chain in miniature: a cold start, GRPO, rejection sampling, SFT, preferences and selection. For a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
envs:
  arithmetic:
    use: arithmetic
    graders:
      correct: {use: math}
rollout: {max_new_tokens: 28, max_staleness: 0}
eval: {every: 0, tasks: 120}
checkpoint: {every: 5, keep: 1}
stages:
  cold-start: {use: sft, train: r1-cold-start.jsonl, batch_size: 8, epochs: 2, learner: {lr: 1e-4}}
  grpo:
    use: rl
    steps: 10
    algorithm: {use: grpo, group_size: 8, groups_per_step: 4}
    learner: {lr: 1e-5}
    gate: {min_score: 0.3}
  sample: {use: rejection_sampling, tasks: 96, samples: 4, tasks_per_step: 32}
  refine: {use: sft, train: sample, batch_size: 16, epochs: 1, learner: {lr: 1e-5}}
  prefer: {use: dpo, train: sample, batch_size: 8, epochs: 1, learner: {lr: 2e-6}}
  best: {use: select}
