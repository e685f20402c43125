"""Sampling through the whole system against bare vLLM, and an update's pause against vLLM's bare reload.

python -m benchmarks.sampling
"""

import time
from pathlib import Path
from statistics import median
from typing import Any

from transformers import AutoModelForCausalLM

from benchmarks.data import write_workloads
from benchmarks.measure import INFLIGHT, rounds, run_recipe, spread, workload
from benchmarks.scaling import MODEL
from rl.core.heap import reuse_freed_memory
from rl.engine.engine import Engine
from rl.engine.protocol import EngineSpec
from rl.engine.vllm_backend import engine_arguments, import_vllm
from rl.engine.vllm_cpu import fuse_norms
from rl.models.files import ModelFiles
from rl.runs.storage.files import read_lines
from rl.weights.publisher import Publisher
from tests.support.helpers import SECRET, in_process, publish

_RELOADS = 5


class Bare:
    """vLLM's own offline interface, with the engine's arguments, kernels and allocator settings."""

    def __init__(self, spec: EngineSpec) -> None:
        import_vllm(spec)
        reuse_freed_memory()
        import vllm

        self._llm = vllm.LLM(**engine_arguments(spec))
        self._llm.apply_model(fuse_norms)

    def tokens_a_second(self, contexts: list[list[int]], lengths: list[int]) -> float:
        from vllm import SamplingParams

        settings = {"logprobs": 0, "detokenize": False, "ignore_eos": True}
        parameters = [SamplingParams(seed=seed, max_tokens=length, **settings) for seed, length in enumerate(lengths)]
        self._llm.reset_prefix_cache()
        began = time.perf_counter()
        results = self._llm.generate([{"prompt_token_ids": ids} for ids in contexts], parameters, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - began)

    def reload_s(self) -> float:
        """From tensors that are already in memory. It leaves the tied head stale, which ours repairs."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload

        config = self._llm.llm_engine.vllm_config
        weights = [(name, p.detach().clone()) for name, p in _model().named_parameters()]

        def load(model: Any) -> float:
            began = time.perf_counter()
            with set_current_vllm_config(config):
                reload.initialize_layerwise_reload(model)
                model.load_weights(weights)
                reload.finalize_layerwise_reload(model, config.model_config)
            return time.perf_counter() - began

        return self._llm.apply_model(load)[0]


def _model() -> Any:
    return AutoModelForCausalLM.from_pretrained(ModelFiles.find(MODEL).folder(), dtype="float32")


def _sampling(bare: Any) -> None:
    speeds: dict[str, list[float]] = {"system": [], "bare": []}
    for _ in rounds():
        calls: list[dict[str, Any]] = []

        def keep(run: Path, calls: list[dict[str, Any]] = calls) -> None:
            calls += [episode["calls"][0] for episode in read_lines(run / "episodes" / "step-000002.jsonl.gz")]

        # With no reward there is nothing to train, so the second step is sampling and grading alone.
        settings = ("steps=2", "rollout.max_staleness=0", "envs.task.graders.correct.weight=0", "device=cpu")
        step = run_recipe(INFLIGHT, workload("long"), *settings, inspect=keep).metrics[1]
        speeds["system"].append(step["completion_tokens"] / step["wait_s"])
        contexts = [call["context_ids"] for call in calls]
        bare.tokens_a_second(contexts, [4] * len(calls))
        speeds["bare"].append(bare.tokens_a_second(contexts, [len(call["sampled_ids"]) for call in calls]))
    ratio = median(speeds["system"]) / median(speeds["bare"])
    print(f"sampling: {spread(speeds['system'], 0)} tokens/s, {ratio:.0%} of bare vLLM's {spread(speeds['bare'], 0)}")


def _pause(bare: Any, spec: EngineSpec) -> None:
    model, publisher, ours, theirs = _model(), Publisher("127.0.0.1", SECRET), [], []
    with in_process(Engine, spec, SECRET) as engine:
        for version in range(1 + _RELOADS):
            model.model.norm.weight.data += 1e-3
            ours.append(engine.update(publish(publisher, model, version)).pause_s)
            theirs.append(bare.reload_s())
    ratio = median(ours[1:]) / median(theirs[1:])
    print(f"pause: {spread(ours[1:])} s, {ratio:.2f} times vLLM's bare reload of {spread(theirs[1:])}")


def main() -> None:
    write_workloads()
    spec = EngineSpec(ModelFiles.find(MODEL), "vllm", 4096)
    with in_process(Bare, spec) as bare:
        _sampling(bare)
        _pause(bare, spec)


if __name__ == "__main__":
    main()
