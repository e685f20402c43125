# An outcome reward model from PandaLM's pairs. `python -m benchmarks.data` writes the file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
stages:
  pandalm: {use: reward_model, train: ../../runs/benchmark-data/pandalm.jsonl, eval_share: 0.25, batch_size: 16}
learner: {lr: 2e-5}
eval: {every: 0, tasks: 1000}
