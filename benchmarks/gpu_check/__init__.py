"""Checks and times every CUDA path that the installed packages allow. Without a GPU, the same code runs on the CPU.

    python -m benchmarks.gpu_check [PART ...] [--out FOLDER]

It needs only torch, transformers, peft and, on a GPU, triton. Each part is saved as it ends, so a run that is cut
off loses nothing that was done.
"""
