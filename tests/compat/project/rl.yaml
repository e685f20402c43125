model: small
run_dir: rl
steps: 6
deterministic: true
envs:
  toy: {use: dataset, train: train.jsonl, eval: test.jsonl, prompt: "{question}", graders: {digits: "rewards.py:digits"}}
algorithm: {use: grpo, group_size: 4, groups_per_step: 2}
rollout: {backend: transformers, max_new_tokens: 8, threads: 1}
learner: {lr: 3e-3, threads: 1}
eval: {tasks: 2}
checkpoint: {every: 2, keep: 1}
