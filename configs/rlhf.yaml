# SFT, a reward model, and PPO against it. For three GPUs of 80 GB: one samples, one trains and one grades.
model: Qwen/Qwen2.5-1.5B
device: cuda
rollout: {max_new_tokens: 512, max_seq_len: 2048, long_prompts: drop}
stages:
  sft:
    use: sft
    train: HuggingFaceH4/ultrafeedback_binarized:default:train_sft
    eval: HuggingFaceH4/ultrafeedback_binarized:default:test_sft
    batch_size: 64
    learner: {lr: {schedule: cosine, value: 2e-5, warmup: 20}}
  reward:
    use: reward_model
    train: HuggingFaceH4/ultrafeedback_binarized:default:train_prefs
    eval: HuggingFaceH4/ultrafeedback_binarized:default:test_prefs
    batch_size: 64
    centre: 0.01
    learner: {lr: {schedule: linear, value: 1e-5}}
    gate: {min_score: 0.6}
  ppo:
    use: rl
    steps: 300
    frozen: {reward: {model: reward}}
    envs:
      chat:
        use: dataset
        train: HuggingFaceH4/ultrafeedback_binarized:default:train_gen
        eval: HuggingFaceH4/ultrafeedback_binarized:default:test_gen
        prompt: "{prompt}"
        graders: {reward: {use: reward_model, model: reward}}
    algorithm: {use: ppo, group_size: 1, groups_per_step: 128, kl: 0.05, critic: {lr: 1e-5, warmup: 5}}
