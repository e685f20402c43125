# Six intents of Banking77, answered in one word. `python -m benchmarks.data` writes the two files.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 40
envs:
  task:
    use: dataset
    train: ../../runs/benchmark-data/short-train.jsonl
    eval: ../../runs/benchmark-data/short-test.jsonl
    prompt: "Message: {text}\nWhich topic is this message about: delivery, exchange, pin, refund, close, stolen? Answer with one word."
    graders:
      correct: {use: "rewards.py:one_topic"}
algorithm: {use: async_grpo, group_size: 8, groups_per_step: 4}
rollout: {max_new_tokens: 8, temperature: 1.0, max_staleness: 0}
learner: {lr: 2e-5}
eval: {every: 15, tasks: 120}
