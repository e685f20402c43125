# A small real model learns a game of three turns, in which only the feedback tells it what to say. For a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
envs:
  trail:
    use: trail
    dedupe: none  # Tasks differ in what the prompt does not show.
    graders:
      success: {use: info}
      progress: {use: info, key: progress, weight: {schedule: linear, value: 1}}
algorithm: {use: grpo, group_size: 8, groups_per_step: 4}
rollout: {max_new_tokens: 8, max_staleness: 0}
learner: {lr: 2e-5}
eval: {every: 10, tasks: 120}
checkpoint: {every: 10, keep: 1}
episodes: {format: compact}
