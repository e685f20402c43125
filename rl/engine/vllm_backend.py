"""vLLM, stepped in this process so that it is known which weights computed each token."""

import functools
import importlib
import itertools
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rl.core.errors import RunError, TransferFault, describe
from rl.engine import vllm_cpu
from rl.engine.grammars import Grammars
from rl.engine.protocol import EngineSpec, Request, Token
from rl.engine.vllm_kept_sets import MAX_LOGPROBS, KeptSetReader
from rl.models.families import family_of
from rl.models.files import ModelFiles, heads_of
from rl.models.routers import Routers
from rl.models.towers import decoder_config, has_tower, loads_decoder_alone
from rl.weights.adapters import adapts_experts, peft_config, write_adapter
from rl.weights.layout import Source
from rl.weights.naming import skeleton

log = logging.getLogger(__name__)

DECODER_FORMAT = "rl-decoder"
"""The name under which vLLM's workers know the loader that passes over a tower."""
_GIB = 1 << 30
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The sizes that vLLM has slots for.


def set_environment(spec: EngineSpec) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    # All of an engine's processes are on one node.
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    if not spec.overlaps_steps:
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
    if spec.device == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # Compiling would need a C++ compiler. torch has read the variable already, so it is for child processes.
        torch._dynamo.config.disable = os.environ.setdefault("TORCH_COMPILE_DISABLE", "1") == "1"


def _uses_newer_runner(spec: EngineSpec) -> bool:
    return os.environ.get("VLLM_USE_V2_MODEL_RUNNER", "1" if spec.overlaps_steps else "0") == "1"


def _merges_adapter(spec: EngineSpec) -> bool:
    """Whether the adapter is added to vLLM's weights at each update. Its kernels for adapted experts need Triton."""
    if spec.lora is None:
        return False
    config = spec.model.config()
    return family_of(config).vllm_needs_merged_adapter or adapts_experts(skeleton(config), spec.lora)


def _cpu_cache_bytes(spec: EngineSpec) -> int:
    """1 GiB, or room for two sequences of full length if that is more."""
    config = spec.model.config().get_text_config()
    _, heads, width = heads_of(config)
    per_token = 2 * config.num_hidden_layers * heads * width * getattr(torch, spec.dtype).itemsize
    return max(2 * spec.max_seq_len * per_token, min(_GIB, 1024 * spec.max_seq_len * per_token))


def _model_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Those that depend on the model's files and family."""
    config = spec.model.config()
    # Mistral's folders also hold the model in a format of their own, which vLLM would prefer. Updates do not fit that.
    arguments = {"config_format": "hf", "load_format": "hf", **family_of(config).vllm_arguments}
    if loads_decoder_alone(config):
        arguments |= {"hf_config_path": _decoder_folder(spec.model).name, "load_format": DECODER_FORMAT}
    elif has_tower(config):
        arguments["language_model_only"] = True
    if spec.device == "cpu" and skeleton(config)._is_stateful:
        # For recurrent layers vLLM can cache prefixes only by splitting prompts, which its CPU runner must not do.
        arguments["enable_prefix_caching"] = False
    if spec.lora and not _merges_adapter(spec):
        # By default it prepares every layer for an adapter, including experts, which costs time and needs Triton.
        targets = peft_config(skeleton(config), spec.lora).target_modules
        arguments["lora_target_modules"] = sorted({target.rpartition(".")[2] for target in targets})
    return arguments


@functools.cache
def _decoder_folder(model: ModelFiles) -> tempfile.TemporaryDirectory[str]:
    """A configuration of the decoder alone, kept until the process ends.

    vLLM's classes for whole models import torchvision and read the image processor, even when told to use text only.
    """
    config, folder = decoder_config(model), tempfile.TemporaryDirectory(prefix="rl-decoder-")
    config.architectures = [type(skeleton(config)).__name__]
    config.save_pretrained(folder.name)
    return folder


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
        # The learner must be able to reproduce the distribution: temperature, top-p and top-k, and nothing else.
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "worker_extension_cls": "rl.engine.vllm_worker.WeightLoader",
        **_model_arguments(spec),
    }
    if not spec.overlaps_steps:
        arguments["async_scheduling"] = False
    if spec.float32_logits:
        arguments["hf_overrides"] = arguments.get("hf_overrides", {}) | {"head_dtype": "float32"}
    if spec.quantization:
        # With a scale for each token, and not for the batch, a reply does not depend on its company.
        arguments["quantization"] = "fp8_per_channel"
    if spec.tensor_parallel > 1:
        arguments["distributed_executor_backend"] = "mp"
    if spec.device == "cpu":
        arguments |= {
            "enforce_eager": True,
            "block_size": vllm_cpu.block_size(spec.dtype),
            "kv_cache_memory_bytes": _cpu_cache_bytes(spec),
        }
        # A seeded request whose prompt is split over steps crashes vLLM's CPU runner.
        arguments |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(spec.max_seq_len, 2048)}
    else:
        arguments |= {"enable_sleep_mode": spec.sleeps, "gpu_memory_utilization": spec.gpu_share or 0.85}
    if spec.lora and not _merges_adapter(spec):
        arguments |= {"enable_lora": True, "max_lora_rank": min(r for r in _LORA_RANKS if r >= spec.lora.rank)}
    # Only a limit on what a request may ask for. It reserves nothing.
    return arguments | spec.vllm | _routing_arguments(spec) | {"max_logprobs": MAX_LOGPROBS}


def _routing_arguments(spec: EngineSpec) -> dict[str, Any]:
    if not spec.records_routes:
        return {}
    if _uses_newer_runner(spec):
        return {"enable_return_routed_experts": True}
    # `RouteCache` is attached after CUDA graphs would have been captured, and is read between two steps.
    return {"enforce_eager": True, "async_scheduling": False}


@contextmanager
def _explaining_failure(spec: EngineSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(
            f"vLLM is installed but did not start on {spec.device}: {describe(error)}\n"
            "Repair it (docs/install.md), or set rollout.backend=transformers to go without it."
        ) from error


def import_vllm(spec: EngineSpec) -> None:
    set_environment(spec)
    with _explaining_failure(spec):
        importlib.import_module("vllm.v1.engine.llm_engine")


class VllmBackend:
    """The `Backend` that samples with vLLM."""

    def __init__(self, spec: EngineSpec, stop_ids: list[int]) -> None:
        import_vllm(spec)
        self._family = family_of(spec.model.config())
        with _explaining_failure(spec):
            import vllm
            from vllm.usage.usage_lib import UsageContext

            from rl.engine.vllm_grammars import GrammarBackend

            self._family.before_vllm_starts()
            # The first gives the batch limits that suit the device. The second gives 128 sequences on any GPU.
            context = UsageContext.LLM_CLASS if not spec.conservative else UsageContext.ENGINE_CONTEXT
            self._llm = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**engine_arguments(spec)), context)
            if spec.device == "cpu":
                self._llm.apply_model(vllm_cpu.fuse_norms)
                self._llm.apply_model(vllm_cpu.rotate_latent_attention_plainly)
        # Requests go straight to vLLM's core. The layer above it would build several objects for every token.
        self._client, self._core = self._llm.engine_core, self._llm.engine_core.engine_core
        self._stop_ids = stop_ids
        self._grammars = GrammarBackend(Grammars(spec.model), self._core.structured_output_manager)
        self._merged_lora = spec.lora if _merges_adapter(spec) else None
        self._adapter_config = None
        if spec.lora and not self._merged_lora:
            self._adapter_config = peft_config(skeleton(spec.model.config()), spec.lora)
        self._adapter: Any = None
        # vLLM still knows a removed request until its next step, so a name is never used twice.
        self._serial = itertools.count()
        self._aliases: dict[str, str] = {}
        self._scoring: dict[str, Future[list[float]]] = {}
        self._kept_sets = KeptSetReader(self._llm.model_config.get_vocab_size())
        self._expert_layers = Routers.of(spec.model.config()).layers if spec.records_routes else []
        self._reads_routes = spec.records_routes and not self._llm.vllm_config.use_v2_model_runner
        self._next_routes: dict[str, tuple[int, int]] = {}
        """The positions whose routes each request's next token brings: the first, and the end."""
        if self._reads_routes:
            self._llm.collective_rpc("record_routes")
        log.info(self.describe())

    def describe(self) -> str:
        config = self._llm.vllm_config
        runner, limits = 2 if config.use_v2_model_runner else 1, config.scheduler_config
        return (
            f"vLLM runs up to {limits.max_num_seqs} sequences and {limits.max_num_batched_tokens} tokens a step, "
            f"on model runner {runner}, {'with' if limits.async_scheduling else 'without'} asynchronous scheduling"
        )

    def add(self, request: Request, salt: str) -> None:
        from vllm.sampling_params import SamplingParams

        sampling, routes_from = request.sampling, min(request.routes_from, len(request.context) - 1)
        parameters = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=request.seed,
            logprobs=self._kept_sets.add(request.id, sampling),
            detokenize=False,
            ignore_eos=True,
            stop_token_ids=self._stop_ids,
            routed_experts_prompt_start=routes_from,
        )
        self._next_routes[request.id] = routes_from, len(request.context)
        processed = self._processed(request.id, request.context, parameters, salt)
        if sampling.grammar:
            self._grammars.constrain(processed.sampling_params, request)
        self._client.add_request(processed)
        self._aliases[request.id] = processed.request_id

    def score(self, ids: list[int]) -> Future[list[float]]:
        from vllm.sampling_params import SamplingParams

        parameters = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        processed = self._processed("score", ids, parameters, f"score-{next(self._serial)}")
        self._client.add_request(processed)
        return self._scoring.setdefault(processed.request_id, Future())

    def _processed(self, name: str, ids: list[int], parameters: Any, salt: str) -> Any:
        """A request as vLLM's core takes it."""
        alias, prompt = f"{next(self._serial)}/{name}", {"type": "token", "prompt_token_ids": ids, "cache_salt": salt}
        tasks = self._llm.get_supported_tasks()
        return self._llm.input_processor.process_inputs(alias, prompt, parameters, tasks, lora_request=self._adapter)

    def step(self) -> list[Token]:
        tokens = []
        for output in self._client.get_output().outputs:
            if output.finish_reason is not None and str(output.finish_reason) not in ("stop", "length"):
                raise RunError(f"vLLM ended a request with the reason {str(output.finish_reason)!r}.")
            # The first column of log-probabilities is of the token that was given or sampled.
            if output.request_id in self._scoring:
                scores = output.new_prompt_logprobs_tensors.logprobs[:, 0].tolist()
                self._scoring.pop(output.request_id).set_result(scores)
            elif output.new_token_ids:
                request = output.request_id.partition("/")[2]
                logprob = output.new_logprobs.logprobs.item(0)
                kept = self._kept_sets.read(request, output.new_logprobs)
                fault = self._grammars.fault(request)
                tokens.append(Token(request, output.new_token_ids[0], logprob, output.routed_experts, kept, fault))
        return self._with_routes(tokens) if self._expert_layers and tokens else tokens

    def _with_routes(self, tokens: list[Token]) -> list[Token]:
        """vLLM's routes have a place for every layer, dense ones too."""
        routes: list[Any] = [token.routes for token in tokens]
        if self._reads_routes:
            spans = []
            for token in tokens:
                start, end = self._next_routes[token.request]
                spans.append((self._aliases[token.request], start, end))
                self._next_routes[token.request] = end, end + 1
            routes = self._llm.collective_rpc("read_routes", args=(spans,))[0]
        return [token._replace(routes=own[:, self._expert_layers]) for token, own in zip(tokens, routes, strict=True)]

    def drain(self) -> list[Token]:
        tokens: list[Token] = []
        if self._core.batch_queue:
            self._core.pause_scheduler(mode="keep", clear_cache=False)
            while self._core.batch_queue:
                tokens += self.step()
            self._core.resume_scheduler()
        return tokens

    def cache_use(self) -> float:
        return self._core.scheduler.get_kv_cache_usage()

    def remove(self, requests: Iterable[str]) -> None:
        aliases = []
        for request in requests:
            aliases.append(self._aliases.pop(request))
            del self._next_routes[request]
            self._kept_sets.remove(request)
            self._grammars.remove(request)
        self._client.abort_requests(aliases)

    def load(self, source: Source) -> None:
        if not self._adapter_config:
            for fault in filter(None, self._llm.collective_rpc("load_new_weights", args=(source, self._merged_lora))):
                raise TransferFault(*fault)
            return
        from vllm.lora.request import LoRARequest

        # One slot, overwritten in place, so that running requests go on with the new adapter. vLLM reads
        # adapters only from files, and does not read this one again.
        with tempfile.TemporaryDirectory(prefix="rl-adapter-") as folder:
            tensors = ((name, self._family.for_vllm_adapter(name, tensor)) for name, tensor in source.tensors())
            write_adapter(Path(folder), self._adapter_config, tensors)
            self._llm.add_lora(LoRARequest("policy", 1, folder, load_inplace=True))
        self._adapter = self._adapter or LoRARequest("policy", 1, folder)

    def recompute(self) -> None:
        self._llm.reset_prefix_cache(reset_running_requests=True)

    def set_asleep(self, asleep: bool) -> None:
        if asleep:
            self._llm.sleep(level=1, mode="keep")
        else:
            self._llm.wake_up()
