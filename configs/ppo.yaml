# The quickstart's task with PPO: a value head on the policy instead of a group's baseline. For a CPU.
extends: quickstart
algorithm:
  use: ppo
  group_size: 4
  groups_per_step: 8
  critic: {lr: 3e-4, warmup: 1, weight: 0.1}
  advantage: {lam: 1.0}
