"""Muon against torch's, the trial of a plugin, the saving of any state, and the memory estimate."""

import functools
import json

import pytest
import torch

import rl
from rl.config.learner import LearnerConfig, LoraConfig
from rl.core.errors import UserError
from rl.core.objects import ObjectName
from rl.learner import optimizer_state, optimizers
from rl.learner.checkpoint_files import CheckpointReader, CheckpointWriter
from rl.learner.memory import GIB, Workload, estimate
from rl.learner.optimizer_plugin import OptimizerPlugin, hidden_matrices
from rl.learner.optimizer_state import Holding
from rl.learner.optimizer_trial import ADAMW, check_optimizer, try_optimizer
from rl.learner.shape import ModelShape
from rl.weights.naming import skeleton
from tests.support import models, shapes


def config_of(function, **settings):
    return LearnerConfig(optimizer={"use": ObjectName.of(function)}, **settings)


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (3, 40, 24)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.01), ("float32", 0.05)])
def test_muon_is_torchs_for_each_matrix_of_a_stack(shape, nesterov, dtype, tolerance):
    torch.manual_seed(0)
    start, settings = torch.randn(shape), {"lr": 0.01, "weight_decay": 0.1}
    ours = torch.nn.Parameter(start.clone())
    theirs = [torch.nn.Parameter(matrix.clone()) for matrix in start.view(-1, *shape[-2:])]
    muon = optimizers.muon([{"params": [ours], "hidden": True, **settings}], nesterov=nesterov, ns_dtype=dtype)
    reference = torch.optim.Muon(theirs, nesterov=nesterov, adjust_lr_fn="match_rms_adamw", **settings)
    for _ in range(3):
        # Experts' gradients differ in size, and each must be normalised by itself.
        gradients = [torch.randn(shape[-2:]) * 10**n for n in range(len(theirs))]
        ours.grad = torch.stack(gradients).view(shape)
        for matrix, gradient in zip(theirs, gradients, strict=True):
            matrix.grad = gradient
        muon.step()
        reference.step()
    expected = torch.stack(theirs).view(shape)
    assert (ours - expected).norm() < tolerance * (expected - start).norm()


def test_muon_leaves_an_expert_without_tokens_alone_and_moves_others_as_far_as_adamw_would():
    weights = torch.nn.Parameter(torch.zeros(2, 64, 256))
    weights.grad = torch.stack([torch.zeros(64, 256), 1e-4 * torch.randn(64, 256)])
    optimizers.muon([{"params": [weights], "hidden": True, "lr": 1.0, "weight_decay": 0.0}]).step()
    assert not weights[0].any()
    assert weights[1].square().mean().sqrt().item() == pytest.approx(0.2, rel=0.2)


@pytest.mark.parametrize("lora", [None, LoraConfig()])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "lfm2", "gpt_oss"])
def test_hidden_matrices_are_the_layers_projections(family, lora):
    model = skeleton(models.build(family).config, lora)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    words = ("norm", "ln_", "embed", "wte", "wpe", "lm_head", "bias", "conv.conv", "sinks")
    assert hidden_matrices(model) & trained == {name for name in trained if not any(word in name for word in words)}


class Plain(torch.optim.Optimizer):
    """Gradient descent, for the faulty ones below to spoil."""

    def __init__(self, groups):
        super().__init__(groups, {})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = p.data - group["lr"] * self.direction(p, self.state[p], group)

    def direction(self, p, state, group):
        return p.grad


def variant(direction, **attributes):
    kind = type("Variant", (Plain,), {"direction": direction, **attributes})
    return lambda groups: kind(groups)


def counts_in_an_attribute(self, p, state, group):
    self.count = getattr(self, "count", 0) + 1
    return p.grad / self.count


def keeps_an_object(self, p, state, group):
    state["generator"] = torch.Generator()
    return p.grad


def keeps_the_gradient(self, p, state, group):
    before, state["last"] = state.get("last", 0), p.grad
    return p.grad + before


def needs_a_gpu(self, p, state, group):
    raise RuntimeError("Expected a CUDA tensor")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda groups: None, "returned NoneType"),
        (lambda groups: torch.optim.Muon(groups), r"failed when given \S+ and others: ValueError: Muon only supports"),
        (lambda groups: torch.optim.AdamW(groups[0]["params"]), "ignores learner.lr"),
        (lambda groups: torch.optim.AdamW(groups[0]["params"][:1]), "does not optimize exactly"),
        (variant(lambda *_: 1 / 0), r"failed in a step: ZeroDivisionError.*test_optimizers.py, line"),
        (variant(lambda *_: 0), "changed no weight"),
        (variant(keeps_the_gradient), "NaN or infinite.*\n.*clone"),
        (variant(counts_in_an_attribute), "other steps after its state is saved and loaded"),
        (variant(keeps_an_object), "cannot be saved: its state generator is a Generator"),
        (variant(lambda _, p, s, group: p.grad / sum(q.grad.norm() for q in group["params"])), "sees of another"),
        (variant(lambda _, p, *__: p.grad / p.grad.norm(), elementwise=True), "`elementwise`, but gives another"),
    ],
)
def test_a_broken_optimizer_is_refused_with_the_cause(function, message):
    with pytest.raises(UserError, match=f"^learner.optimizer: .*{message}"):
        check_optimizer(config_of(function))


def test_one_that_needs_a_gpu_is_left_for_the_learner_to_try():
    config = config_of(variant(needs_a_gpu))
    (warning,) = check_optimizer(config)
    assert "does not run on a CPU" in warning
    with pytest.raises(UserError, match="Expected a CUDA tensor"):
        try_optimizer(config, "cpu")


def normalising_adamw(groups):
    optimizer = torch.optim.AdamW(groups)

    def normalise(*_):
        for p in optimizer.param_groups[0]["params"]:
            p.grad.div_(p.grad.norm())

    optimizer.register_step_pre_hook(normalise)
    return optimizer


@pytest.mark.parametrize(
    ("function", "is_elementwise"),
    [
        *[
            (lambda groups, name=name: getattr(torch.optim, name)(groups), True)
            for name in ("Adam", "SGD", "RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta")
        ],
        (lambda groups: torch.optim.Adagrad(groups), False),
        (lambda groups: torch.optim.Adafactor(groups), False),
        (normalising_adamw, False),
        (variant(lambda _, p, *__: p.grad + torch.randn_like(p)), False),
        (variant(Plain.direction, elementwise=True), True),
    ],
)
def test_only_an_optimizer_that_is_shown_to_be_elementwise_gets_shards(function, is_elementwise):
    before = torch.get_rng_state()
    assert try_optimizer(config_of(function), "cpu").is_elementwise == is_elementwise
    assert torch.equal(torch.get_rng_state(), before)


def test_adamw_is_what_the_learner_assumes_without_a_trial():
    assert try_optimizer(config_of(optimizers.adamw), "cpu") == ADAMW


@pytest.mark.parametrize(
    "settings",
    [{"offload": "optimizer"}, {"deepspeed": {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}}],
)
def test_muon_is_refused_with_offloading(settings):
    with pytest.raises(UserError, match="muon needs whole tensors"):
        check_optimizer(LearnerConfig(optimizer="muon", **settings))


@pytest.mark.parametrize("is_flat", [False, True])
def test_state_of_any_name_and_type_comes_back_exactly(tmp_path, is_flat):
    torch.manual_seed(0)
    build = functools.partial(OptimizerPlugin(config_of(variant(Plain.direction))).build, role="policy", hidden=True)
    before, after = build({"w": torch.zeros(4, 6)}), build({"w": torch.zeros(4, 6)})
    shape, spans = ((24,), [range(24)] * 2) if is_flat else ((4, 6), [])
    state = {
        "weights": torch.randn(shape),
        "../a-b": torch.randn(shape, dtype=torch.float64),
        "G": torch.randn(shape).bfloat16(),
        "g": [torch.randint(-(2**62), 2**62, shape), (torch.rand(shape) > 0.5, None)],
        "step": torch.tensor(2**40 + 1),
        7: {"loss": float("inf"), "factor": 0.1 if is_flat else torch.randn(6, 6).mT},
    }
    before.restore("w", state, {"count": 3})
    record, pieces = optimizer_state.encode(Holding(before, "w", (4, 6), *spans))
    CheckpointWriter(lambda: False).write(tmp_path, {kind: [piece] for kind, piece in pieces.items()}, 0, 1, 1)
    saved = CheckpointReader(tmp_path)
    optimizer_state.restore(Holding(after, "w", (4, 6), *spans), json.loads(json.dumps(record)), saved.read)
    torch.testing.assert_close(after.state_of("w"), state, rtol=0, atol=0)
    assert after.group_state_of("w") == {"count": 3} and not saved.names("weights")


def test_the_estimate_for_muon():
    shape = ModelShape.of(shapes.config("Qwen3-8B"))
    workload, hidden = Workload(shape, "bfloat16", 4096), shape.parameters.total - shape.embeddings

    def saved(**settings):
        adamw, muon = (estimate(workload, LearnerConfig(optimizer=use, **settings)) for use in ("adamw", "muon"))
        return adamw.learner_state - muon.learner_state

    largest = shape.hidden * shape.inner
    assert saved() == pytest.approx(4 * hidden - 20 * largest, rel=1e-3)
    assert saved(ranks=8, zero_stage=3) == pytest.approx(4 * hidden / 8 - 24 * largest, rel=1e-3)
    # Here one rank holds nothing but the embedding, whose state is AdamW's.
    assert -2 * GIB < saved(ranks=16, zero_stage=2) < 0


def test_a_plan_never_offloads_muon(tmp_path):
    envs = {"sums": {"use": "dataset", "train": "/elsewhere.jsonl", "graders": {"correct": "math"}}}
    recipe = {"model": str(shapes.save(tmp_path, "Qwen3-8B")), "envs": envs, "learner": {"optimizer": "muon"}}
    with pytest.raises(UserError, match=r"(?s)muon cannot be offloaded.*learner\.optimizer=adamw"):
        rl.check(recipe, plan=True, gpus="2xH100")
    assert any("offload" in key for key in rl.check(recipe, "learner.optimizer=adamw", plan=True, gpus="2xH100"))
