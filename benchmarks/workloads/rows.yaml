# SFT on PandaLM's chosen replies. The benchmark also runs it as DPO on the pairs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 5
stages:
  rows: {use: sft, train: ../../runs/benchmark-data/pandalm.jsonl, batch_size: 8}
learner: {lr: 2e-6}
