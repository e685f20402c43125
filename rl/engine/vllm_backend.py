"""vLLM, stepped in this process so that the boundary between two tokens is exact."""

import itertools
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from rl.core.errors import RunError, describe
from rl.core.model import heads_of
from rl.engine.protocol import EngineSpec, Request, Token
from rl.weights.adapters import peft_config, write_adapter
from rl.weights.layout import Layout, SharedBuffer
from rl.weights.naming import skeleton

_GIB = 1 << 30
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The sizes that vLLM has slots for.


def set_environment(spec: EngineSpec) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    # All of an engine's processes are on one node.
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")  # The runner that CPUs use, and so the tested one.
    if spec.device == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")  # It would need a C++ compiler.


def _cpu_cache_bytes(spec: EngineSpec) -> int:
    """1 GiB, or room for two sequences of full length if that is more."""
    config = spec.model.config().get_text_config()
    _, heads, width = heads_of(config)
    per_token = 2 * config.num_hidden_layers * heads * width * getattr(torch, spec.dtype).itemsize
    return max(2 * spec.max_seq_len * per_token, min(_GIB, 1024 * spec.max_seq_len * per_token))


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model": str(spec.model.folder()),
        "dtype": spec.dtype,
        "max_model_len": spec.max_seq_len,
        "seed": spec.seed % 2**31,
        "tensor_parallel_size": spec.tensor_parallel,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        # The learner must be able to reproduce the distribution: temperature, and nothing else.
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        # Otherwise a step could still be running on the old weights when the version changes.
        "async_scheduling": False,
        "worker_extension_cls": "rl.engine.vllm_worker.WeightLoader",
    }
    if spec.tensor_parallel > 1:
        arguments["distributed_executor_backend"] = "mp"
    if spec.device == "cpu":
        # Only whole blocks are shared within a group, and the default of 128 exceeds a short prompt.
        arguments |= {
            "enforce_eager": True,
            "block_size": 32,
            "kv_cache_memory_bytes": _cpu_cache_bytes(spec),
        }
        # A seeded request whose prompt is split over steps crashes vLLM's CPU runner.
        arguments |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(spec.max_seq_len, 2048)}
    else:
        arguments |= {"enable_sleep_mode": spec.sleeps, "gpu_memory_utilization": spec.gpu_share or 0.85}
    if spec.lora:
        arguments |= {"enable_lora": True, "max_lora_rank": min(r for r in _LORA_RANKS if r >= spec.lora.rank)}
    return arguments | spec.vllm


class VllmBackend:
    def __init__(self, spec: EngineSpec, stop_ids: list[int]) -> None:
        set_environment(spec)
        try:
            import vllm

            self._llm = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**engine_arguments(spec)))
        except Exception as error:
            raise RunError(
                f"vLLM is installed but did not start on {spec.device}: {describe(error)}\n"
                "Repair it (docs/install.md), or set rollout.backend=transformers to go without it."
            ) from error
        self._stop_ids = stop_ids
        self._adapter_config = spec.lora and peft_config(skeleton(spec.model.config()), spec.lora)
        self._adapter: Any = None
        # vLLM still knows a removed request until its next step, so a name is never used twice.
        self._serial = itertools.count()
        self._aliases: dict[str, str] = {}
        self._scoring: dict[str, tuple[list[int], Future[list[float]]]] = {}

    def add(self, request: Request, salt: str) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = request.sampling
        parameters = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=request.seed,
            logprobs=0,
            detokenize=False,
            ignore_eos=True,
            stop_token_ids=self._stop_ids,
            output_kind=RequestOutputKind.DELTA,
        )
        self._aliases[request.id] = alias = f"{next(self._serial)}/{request.id}"
        prompt = {"type": "token", "prompt_token_ids": request.context, "cache_salt": salt}
        self._llm.add_request(alias, prompt, parameters, lora_request=self._adapter)

    def score(self, ids: list[int]) -> Future[list[float]]:
        from vllm.sampling_params import SamplingParams

        alias = f"{next(self._serial)}/score"
        self._scoring[alias] = ids, Future()
        parameters = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        prompt = {"type": "token", "prompt_token_ids": ids, "cache_salt": f"score-{next(self._serial)}"}
        self._llm.add_request(alias, prompt, parameters, lora_request=self._adapter)
        return self._scoring[alias][1]

    def step(self) -> list[Token]:
        tokens = []
        for result in self._llm.step():
            if result.request_id in self._scoring:
                ids, future = self._scoring.pop(result.request_id)
                future.set_result([result.prompt_logprobs[at][ids[at]].logprob for at in range(1, len(ids))])
                continue
            request, output = result.request_id.partition("/")[2], result.outputs[0]
            if result.finished and output.finish_reason not in ("stop", "length"):
                raise RunError(f"vLLM ended a request with the reason {output.finish_reason!r}.")
            for token, logprobs in zip(output.token_ids, output.logprobs or (), strict=True):
                tokens.append(Token(request, token, logprobs[token].logprob))
        return tokens

    def cache_use(self) -> float:
        return self._llm.engine_core.engine_core.scheduler.get_kv_cache_usage()

    def remove(self, requests: Iterable[str]) -> None:
        self._llm.abort_request([self._aliases.pop(request) for request in requests])

    def load(self, layout: Layout, buffer: SharedBuffer) -> None:
        if not self._adapter_config:
            self._llm.collective_rpc("load_staged_weights", args=(layout, buffer.path))
            return
        from vllm.lora.request import LoRARequest

        # One slot, overwritten in place, so that running requests go on with the new adapter. vLLM reads
        # adapters only from files, and does not read this one again.
        with tempfile.TemporaryDirectory(prefix="rl-adapter-") as folder:
            write_adapter(Path(folder), self._adapter_config, layout.tensors(buffer.tensor))
            self._llm.add_lora(LoRARequest("policy", 1, folder, load_inplace=True))
        self._adapter = self._adapter or LoRARequest("policy", 1, folder)

    def recompute(self) -> None:
        self._llm.reset_prefix_cache(reset_running_requests=True)

    def set_asleep(self, asleep: bool) -> None:
        if asleep:
            self._llm.sleep(level=1, mode="keep")
        else:
            self._llm.wake_up()
