# `short`, played by a harness that a script improves. Run `python -m benchmarks.data` first.
extends: short.yaml
envs:
  task:
    use: harness
    train: ../../runs/benchmark-data/short-train.jsonl
    eval: ../../runs/benchmark-data/short-test.jsonl
    prompt: "{text}"
    command: python harness.py
    files: [harness.py]
tune:
  proposer: {command: python proposer.py}
  candidates: 3
  tasks: 60
  show_answers: true
