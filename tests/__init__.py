import os

from rl.core.heap import hurry_start

hurry_start()  # Also in the processes that tests spawn.

DEVICE = os.environ.get("RL_TEST_DEVICE", "cpu")
if DEVICE == "cpu":  # Whole runs would otherwise choose the GPU and bfloat16, and ask for more GPUs than there are.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
