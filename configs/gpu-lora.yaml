# LoRA on GSM8K, with engine and learner sharing one GPU of 24 GB.
model: Qwen/Qwen2.5-1.5B-Instruct
device: cuda
steps: 200
envs:
  gsm8k:
    use: dataset
    train: openai/gsm8k:main
    eval: openai/gsm8k:main
    prompt: "{question}\nWork step by step, and put the answer in \\boxed{}."
    graders:
      correct: {use: math}
algorithm: {use: grpo, group_size: 8, groups_per_step: 16}
rollout: {max_new_tokens: 512, max_seq_len: 1024, max_staleness: 2}
learner: {lr: 1e-5, lora: {rank: 16}, micro_batch_tokens: 8192, activation_checkpointing: true}
eval: {every: 25, tasks: 500}
checkpoint: {every: 25}
