extends: rl.yaml
run_dir: seeded
steps: 3
rollout: {stop: [a, e, i, o, s, t], max_new_tokens: 16}
stages:
  dapo: {use: rl, algorithm: {use: dapo, entropy: 0.01}}
  sample: {use: rejection_sampling, samples: 8, min_reward: 0.01, tasks_per_step: 10}
  imitate: {use: sft, train: sample, batch_size: 4, eval_share: 0.3}
  prefer: {use: dpo, train: sample, batch_size: 4, eval_share: 0.3}
  taste: {use: reward_model, train: sample, batch_size: 4, eval_share: 0.3}
  learn: {use: distill, teacher: dapo, reward_weight: 0.5}
  best: {use: select, among: [dapo, imitate]}
