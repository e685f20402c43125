# DeepSeek-R1's four stages from a 7B base model, and then distillation. For two nodes of eight 80 GB GPUs.
extends: gpu-dapo
model: Qwen/Qwen2.5-7B
rollout: {long_prompts: drop}
stages:
  cold-start:
    use: sft
    train: open-r1/OpenR1-Math-220k:default
    batch_size: 128
    steps: 100
    learner: {lr: {schedule: cosine, value: 1e-5, warmup: 5}}
  reason: {use: rl, steps: 300, gate: {min_gain: 0}}
  sample: {use: rejection_sampling, samples: 8, keep: 2, tasks_per_step: 512}
  # As in the paper, this starts from the base model again.
  refine: {use: sft, model: "${model}", train: sample, batch_size: 128, epochs: 2, learner: {lr: {schedule: cosine, value: 1e-5}}}
  polish:
    use: rl
    steps: 100
    envs: {math: {graders: {language: {use: language, target: en, weight: 0.1}}}}
  best: {use: select, among: [polish]}
  student: {use: distill, model: Qwen/Qwen2.5-1.5B, teacher: best, steps: 100}
