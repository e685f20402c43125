# Full fine-tuning on GSM8K. One GPU of 80 GB samples while another trains.
extends: gpu-lora
share_gpu: never
algorithm: {groups_per_step: 32}
learner: {lr: 1e-6, lora: null, micro_batch_tokens: null, activation_checkpointing: false}
