model: /project/small
run_dir: /project/run
seed: 0
steps: 5
deterministic: false
device: auto
dtype: auto
share_gpu: auto
stages: {}
envs:
  toy:
    use: dataset
    graders:
      digits:
        use: /project/my_graders.py:digits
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
  group_size: 8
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
  threads: null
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
  max_staleness: 2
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
  threads: null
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
  tasks: 200
  samples: 1
  pass_score: 1.0
  temperature: null
  top_p: 1.0
  top_k: 0
  max_new_tokens: null
checkpoint:
  every: 2
  keep: 9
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
