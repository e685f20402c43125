"""Importing this imports vLLM as an engine on the CPU does, with the modules that it would load while starting."""

import importlib

from rl.engine.protocol import EngineSpec
from rl.engine.vllm_backend import import_vllm
from rl.models.files import ModelFiles

import_vllm(EngineSpec(ModelFiles("."), "vllm", 1))
for module in ("vllm.v1.engine.core", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"):
    importlib.import_module(module)
