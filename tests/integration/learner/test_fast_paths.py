"""The learner's GPU code, as far as a CPU can run it."""

import functools

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from rl.algorithms.credit import weigh
from rl.algorithms.objective import PolicyObjective
from rl.config.learner import LearnerConfig
from rl.core.sequences import Sequence
from rl.learner import fast_paths, kernels, step, trials
from rl.learner.compiler import for_any_size
from rl.learner.fast_paths import FastPaths
from rl.learner.kernels import Blocks, Flash, Flex
from rl.learner.scorer import Scorer
from rl.learner.token_recorder import TokenRecorder
from rl.learner.tree import build_tree
from rl.learner.zero import deepspeed_config
from tests.support import models
from tests.support.helpers import assert_same_gradients, call, plain_grpo_gradients, random_episodes, sequences_of
from tests.unit.learner.test_step import CLIPPED, gradients

CPU = torch.device("cpu")
TRACED = functools.partial(for_any_size, backend="aot_eager")


def scorer_of(family="llama"):
    scorer = Scorer(models.build(family))
    scorer.choose_attention()
    return scorer


def assert_plain_gradients(scorer, family="llama"):
    plain, episodes = models.build(family), random_episodes(0, longest=70)
    sequences = weigh(sequences_of(plain, episodes, np.linspace(-1, 1, len(episodes))))
    assert_same_gradients(gradients(scorer, sequences, 400)[0], plain_grpo_gradients(plain, episodes, sequences))


@pytest.fixture
def flex_on_the_cpu(monkeypatch):
    """torch has no backward kernel for it there, but can run the traced graph. Gives the graphs that were compiled."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(kernels, "for_any_size", functools.partial(for_any_size, backend=backend))
    kernels.compiled_flex.cache_clear()
    yield graphs
    kernels.compiled_flex.cache_clear()


def test_training_runs_the_flex_kernel_that_was_checked_and_compiles_no_other(flex_on_the_cpu):
    scorer = scorer_of("gemma2")
    paths = FastPaths(scorer, CPU)
    paths.attention()
    assert not paths.warnings and scorer.policy.kernels == {Flex}
    checked = len(flex_on_the_cpu)
    assert_plain_gradients(scorer, "gemma2")
    assert len(flex_on_the_cpu) == checked > 0


def test_flash_attention_gets_each_sequences_bounds_and_window(monkeypatch):
    """The kernel itself needs a GPU, so this follows its documented arguments in plain torch."""

    def by_sequence(query, key, value, bounds, key_bounds, longest, key_longest, *, scale, window_size):
        lengths, outputs = bounds.diff().tolist(), []
        assert max(lengths) == longest == key_longest and window_size[1] == 0 and bounds.dtype == torch.int32
        for parts in zip(*(tensor.split(lengths) for tensor in (query, key, value)), strict=True):
            mask = torch.ones(len(parts[0]), len(parts[0]), dtype=torch.bool).tril()
            mask = mask.triu(-window_size[0]) if window_size[0] >= 0 else mask
            heads_first = (part.transpose(0, 1) for part in parts)
            outputs.append(scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True))
        return torch.cat(outputs, dim=1).transpose(0, 1)

    monkeypatch.setattr(kernels, "_varlen", lambda: by_sequence)
    config, results = models.build().config, []
    for kernel in (Flash, Blocks):
        torch.manual_seed(0)
        results.append(trials.attention(config, CPU, torch.float32, kernel, False))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_flash_attention_is_only_for_trees_without_branches():
    backbone = scorer_of().policy
    backbone.kernels = {Flash, Flex}
    apart, shared = (
        [Sequence.of_calls([call([first, 6, 7], [n, 9])]).paths[0] for first, n in pairs]
        for pairs in ([(4, 1), (5, 1)], [(4, 1), (4, 2)])
    )
    assert [backbone._kernel_for(build_tree(paths)) for paths in (apart, shared)] == [Flash, Flex]


def test_compiled_norms_and_a_compiled_head_give_plain_gradients():
    """Whole layers are in `gpu_check`."""
    paths = FastPaths(scorer := scorer_of("qwen3_moe"), CPU)
    paths.head(TRACED)
    paths.norms(TRACED)
    assert list(paths.errors) == ["The fused head", "Compiling the norms"] and scorer.head.is_fused
    assert_plain_gradients(scorer, "qwen3_moe")


def fails(function):
    raise RuntimeError("no compiler was found")


def miscompiles(function):
    """Right at the first size that it meets."""
    sizes = []

    def compiled(first, *others, **named):
        sizes.append(first.shape)
        return function(first if first.shape == sizes[0] else 1.5 * first, *others, **named)

    return compiled


@pytest.mark.parametrize(("compiler", "cause"), [(fails, "no compiler was found"), (miscompiles, "off by")])
@pytest.mark.parametrize("path", ["head", "layers"])
def test_a_path_that_fails_or_is_wrong_at_another_size_gives_way_with_a_warning(path, compiler, cause):
    paths, before = FastPaths(scorer := scorer_of(), CPU), torch.get_rng_state()
    getattr(paths, path)(compiler)
    assert len(paths.warnings) == 1 and cause in paths.warnings[0] and not paths.errors
    assert torch.equal(torch.get_rng_state(), before)
    assert_plain_gradients(scorer)


@pytest.mark.parametrize(
    ("family", "divided", "compiled"),
    [("llama", False, "layers"), ("llama", True, "norms"), ("qwen3_moe", False, "norms"), ("lfm2", False, "norms")],
)
def test_whole_layers_are_compiled_only_where_that_is_safe(monkeypatch, family, divided, compiled):
    tried = []
    for name in ("head", "layers", "norms"):
        monkeypatch.setattr(FastPaths, name, lambda self, name=name, **_: tried.append(name))
    fast_paths.speed_up(scorer_of(family), CPU, True, divided=divided)
    assert tried == ["head", compiled]


class Stop(Exception):
    pass


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_micro_batch_reads_nothing_back_from_the_device_and_leaves_no_tensor_on_the_host(family):
    """The meta device has no values, so whatever would make the host wait for a GPU raises there."""
    scorer, episodes = scorer_of(family), random_episodes(0)
    sequences = weigh(sequences_of(models.build(family), episodes, np.linspace(-1, 1, len(episodes))))
    scorer.to("meta").head.chunk_logits = 50 * models.VOCABULARY
    passes = []

    def backward(loss, is_last):
        loss.backward()
        passes.append(loss.device.type)
        if is_last:
            raise Stop

    with pytest.raises(Stop):
        division = step.Division(150, scorer.policy.shares_prefixes)
        recorder = TokenRecorder(dict(enumerate(sequences)))
        step.accumulate(scorer, sequences, PolicyObjective(CLIPPED, entropy=0.1), backward, division, recorder)
    assert len(passes) > 1 and set(passes) == {"meta"}


def test_the_head_never_holds_more_than_a_few_chunks_of_logits():
    scorer, largest = scorer_of(), []
    scorer.head.chunk_logits = 20 * models.VOCABULARY

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **named or {})
            if isinstance(result, torch.Tensor) and result.dim() == 2 and result.shape[1] == models.VOCABULARY:
                largest.append(len(result))
            return result

    paths = [path for calls in random_episodes(0, longest=70) for path in Sequence.of_calls(calls).paths]
    with Watch():
        outputs = scorer(paths, 1.0, True)
        (outputs["logprobs"] + outputs["entropy"]).sum().backward()
    assert len(outputs["logprobs"]) > 200 and set(largest) - {128} and max(set(largest) - {128}) <= 20


def test_deepspeed_does_not_wait_for_the_device_at_each_pass():
    from deepspeed.utils.config import get_timers_config

    assert not get_timers_config(deepspeed_config(LearnerConfig(), "bfloat16")).enabled
