model: /project/small
run_dir: /project/pipeline
stages:
  revise:
    gate: null
    tasks: 4
    samples: 2
    keep: 1
    min_reward: 0.0
    tasks_per_step: 64
    use: constitution
    principles:
    - Be kind.
    mode: revise
    judge: null
    rounds: 1
    min_judge_score: 0.7
  imitate:
    gate: null
    train:
    - /project/pipeline/stages/revise/data/sft.jsonl
    eval: null
    eval_share: 0.0
    batch_size: 2
    epochs: 1.0
    dedupe: true
    use: sft
    chat_template: true
  tune:
    gate: null
    use: rl
