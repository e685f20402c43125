model: /project/small
run_dir: /project/rl
seed: 0
steps: 6
deterministic: true
device: auto
dtype: auto
share_gpu: auto
stages: {}
envs:
  toy:
    use: dataset
    graders:
      digits:
        use: /project/rewards.py:digits
        weight: 1.0
        gate: null
        min_score: null
        timeout_s: null
    weight: 1.0
    timeout_s: 3600.0
    max_tasks: 2000000
    dedupe: near
    curriculum: null
    train: /project/train.jsonl
    eval: /project/test.jsonl
    prompt: '{question}'
frozen: {}
algorithm:
  use: grpo
  group_size: 4
  groups_per_step: 2
  advantage:
    use: standardised
  loss:
    use: clipped
  correction: null
  normalise: tokens
  whiten: false
  kl: 0.0
  entropy: 0.0
  minibatches: 1
  epochs: 1
  critic: null
  refill: null
  overlong: null
rollout:
  cpus: 0.25
  threads: 1
  resources: {}
  backend: transformers
  engines: 1
  tensor_parallel: 1
  env_workers: 1
  max_new_tokens: 8
  max_seq_len: null
  long_prompts: error
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop: []
  chat_template_kwargs: {}
  max_staleness: 0
  transport: zeromq
  kv_cache: keep
  vllm: {}
grading:
  workers: 1
  processes: 2
  max_failure_rate: 0.5
  outage_s: 900.0
learner:
  cpus: 0.25
  threads: 1
  resources: {}
  ranks: 1
  zero_stage: null
  lr: 0.003
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: null
  activation_checkpointing: false
  offload: none
  lora: null
  deepspeed: {}
  timeout_s: 3600.0
eval:
  every: 50
  tasks: 2
  samples: 1
  pass_score: 1.0
  temperature: null
  top_p: 1.0
  top_k: 0
  max_new_tokens: null
checkpoint:
  every: 2
  keep: 1
  evaluated: false
supervision:
  stuck_s: 300.0
  max_restarts: 5
guard:
  non_finite: act
  spike: act
  spike_factor: 10.0
  collapse: act
  max_rollbacks: 3
  weights: act
  weights_every: 20
  weights_tolerance: null
  device: 'off'
  device_every: 20
  monitors: warn
metrics:
  port: 0
  targets: null
  tensorboard: false
  wandb: null
job:
  pip: []
  files: []
  secrets: []
serve:
  engines: 1
  batch_size: 32
  max_staleness: null
  graders: {}
  feedback_wait_s: 300.0
  min_gain: 0.0
  max_regression: 0.05
  keep: 3
  retention_days: 30.0
  max_replies: 100000
  max_request_bytes: 1048576
  requests_per_minute: 6000.0
  max_concurrent: 256
  timeout_s: 300.0
tune:
  proposer: null
  env: null
  tasks: 50
  candidates: 10
  max_tokens: null
  max_hours: null
  concurrency: 16
  show_answers: false
