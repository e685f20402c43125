extends: rl.yaml
run_dir: lora
algorithm: {use: ppo, kl: 0.01, minibatches: 2}
learner: {lora: {rank: 2}}
