# A process reward model from ProcessBench's GSM8K solutions. `python -m benchmarks.data` writes the file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 12
stages:
  processbench:
    use: reward_model
    kind: process
    train: ../../runs/benchmark-data/processbench.jsonl
    eval_share: 0.25
    batch_size: 16
learner: {lr: 2e-5}
eval: {every: 0, tasks: 1000}
