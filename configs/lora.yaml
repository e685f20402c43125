# The quickstart's task with LoRA. Only the adapter is trained, and only it travels. For a CPU.
extends: quickstart
steps: 10
learner: {lr: 3e-4, lora: {rank: 16}}
