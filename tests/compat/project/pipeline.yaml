extends: rl.yaml
run_dir: pipeline
rollout: {stop: [a, e, i, o, s, t], max_new_tokens: 16}
stages:
  revise: {use: constitution, principles: [Be kind.], tasks: 4, samples: 2, min_reward: 0}
  imitate: {use: sft, train: revise, batch_size: 2, epochs: 1}
  tune: {use: rl}
