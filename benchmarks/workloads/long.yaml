# GSM8K's bare questions. `python -m benchmarks.data` writes the file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
envs:
  task:
    use: dataset
    train: ../../runs/benchmark-data/long-train.jsonl
    prompt: "{question}"
    graders:
      correct: {use: "rewards.py:last_number"}
algorithm: {use: grpo, group_size: 8, groups_per_step: 4}
rollout: {max_new_tokens: 128, temperature: 1.0, max_staleness: 1}
learner: {lr: 2e-5}
