# DAPO with a 7B reasoning model, on two nodes of eight 80 GB GPUs: eight sample, and eight train.
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
device: cuda
steps: 300
envs:
  math:
    use: dataset
    train: agentica-org/DeepScaleR-Preview-Dataset
    eval: HuggingFaceH4/MATH-500
    prompt: "{problem}\nWork step by step, and put the answer in \\boxed{}."
    timeout_s: 21600  # It includes the wait for an engine, and five batches are in flight.
    graders:
      correct: {use: math}
algorithm:
  use: dapo
  group_size: 16
  groups_per_step: 128
  minibatches: 4
  overlong: {buffer: 4096}
  correction: truncated
rollout: {engines: 4, tensor_parallel: 2, env_workers: 4, max_new_tokens: 16384, max_seq_len: 18432, max_staleness: 4}
grading: {workers: 2, processes: 8}
learner:
  ranks: 8
  zero_stage: 3
  activation_checkpointing: true
  lr: {value: 1e-6, warmup: 20}
  weight_decay: 0.1
eval: {every: 20, tasks: 500, samples: 4, temperature: 0.6, top_p: 0.95}
checkpoint: {every: 20}
