"""Moving a micro-batch's arrays to the device without waiting for it."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":  # A copy from ordinary memory would wait for every kernel that is queued.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
