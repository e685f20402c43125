"""Real learner ranks, each in a process of its own, with a few windows into them."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager

import torch

from rl.algorithms.objective import Likelihood
from rl.config.learner import LearnerConfig
from rl.learner.rank import LearnerRank, LearnerSpec
from rl.models.files import ModelFiles
from rl.weights.manifest import WeightManifest
from rl.weights.naming import full_shape
from tests import DEVICE
from tests.support.helpers import SECRET, in_process
from tests.support.runs import wait_for


def _plain(name):
    return name.removeprefix("policy.model.")


class Fitting(Likelihood):
    """Gives every parameter a gradient, a critic's too."""

    def __call__(self, tokens):
        loss, statistics = super().__call__(tokens)
        return loss + ((tokens.get("values", 1) - 1) ** 2 * tokens["weight"]).sum(), statistics


class Poisoned(Fitting):
    def __call__(self, tokens):
        loss, statistics = super().__call__(tokens)
        return loss * (torch.nan if torch.distributed.get_rank() == 1 else 1), statistics


class Inspected(LearnerRank):
    def __init__(self, index, *arguments):
        if DEVICE == "cuda":  # As Ray would.
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[index]
        super().__init__(*arguments)
        torch.set_num_threads(1)

    def gradients(self, sequences, objective, budget=10_000, chunk_logits=None):
        self._division = dataclasses.replace(self._division, budget=budget)
        self.scorer.head.chunk_logits = chunk_logits
        self.accumulate(sequences, objective)
        parameters = self.sharded.parameters.items()
        found = {_plain(name): self.sharded.gradient(p).float().cpu().numpy().copy() for name, p in parameters}
        return found, self.sharded.step({})

    def apply(self, function, *arguments):
        """Runs a test's own module-level function on this rank."""
        return function(self, *arguments)

    def masters(self, kind="weights"):
        """The whole float32 weights, or one of Adam's moments, put together from every rank's own span."""
        found = {}
        for name, parameter in self.sharded.parameters.items():
            whole = torch.zeros(full_shape(parameter), device=DEVICE)
            held, own = self.sharded.span(parameter), self.sharded.own_span(parameter)
            if own:
                values = self.sharded.read(parameter, kind)
                whole.view(-1)[own.start : own.stop] = values[own.start - held.start : own.stop - held.start]
            torch.distributed.all_reduce(whole)
            found[_plain(name)] = whole.cpu().numpy()
        return found

    def perturb(self, match):
        self._part = None
        for name, parameter in self.sharded.parameters.items():
            if match in name and (span := self.sharded.span(parameter)):
                noise = torch.randn(full_shape(parameter), generator=torch.Generator().manual_seed(0)).flatten()
                weights = self.sharded.read(parameter, "weights").cpu()
                self.sharded.write(parameter, "weights", weights + 0.05 * noise[span.start : span.stop])
        self.sharded.spread_weights()

    def frozen_bits(self):
        frozen = [p for p in self._model.parameters() if not p.requires_grad]
        with self.sharded.gathered(frozen):
            return torch.cat([p.flatten() for p in frozen]).view(torch.uint8).cpu().numpy().tobytes()

    def most_held(self, method, *arguments):
        """The most of the model's weights that were whole on this rank at any moment of a call."""
        whole, peak, gathered = self._layout.size / 4, [], self.sharded.gathered

        @contextmanager
        def watched(*given, **named):
            with gathered(*given, **named):
                peak.append(sum(p.numel() for p in self._model.parameters()) / whole)
                yield

        peak.append(sum(p.numel() for p in self._model.parameters()) / whole)
        self.sharded.gathered = watched
        getattr(self, method)(*arguments)
        del self.sharded.gathered
        return max(peak)

    def has_own_reference(self):
        return self._reference is not self.sharded.forward


class Ranks:
    def __init__(self, ranks):
        self._ranks = ranks

    def each(self, work):
        with ThreadPoolExecutor(len(self._ranks)) as pool:
            calls = [pool.submit(work, rank, index) for index, rank in enumerate(self._ranks)]
            for call in as_completed(calls, timeout=200):
                call.result()  # The first error is the cause, and the other ranks only time out.
            return [call.result() for call in calls]

    def __getattr__(self, method):
        return lambda *arguments: self.each(lambda rank, _: getattr(rank, method)(*arguments))[0]

    def spec(
        self, folder, dtype="float32", reference=False, critic=False, critic_model=None, transport=None, **settings
    ):
        if settings.get("zero_stage") == 3:  # By default DeepSpeed leaves tensors as small as these whole.
            settings["deepspeed"] = {"zero_optimization": {"stage3_param_persistence_threshold": 200}}
        config = LearnerConfig(ranks=len(self._ranks), timeout_s=60, **{"compile": False} | settings)
        critic_model = critic_model and ModelFiles(str(critic_model))
        return LearnerSpec(
            ModelFiles(str(folder)), config, DEVICE, dtype, 0, reference, critic, critic_model, transport=transport
        )

    def start(self, folder, **settings):
        self.build(self.spec(folder, **settings))
        return self

    def save(self, folder):
        self.each(lambda rank, _: rank.save(folder))
        wait_for(lambda: all(self.each(lambda rank, _: rank.has_saved())))

    def manifest(self, version):
        published = self.each(lambda rank, _: rank.publish())
        return WeightManifest(version, published[0][0], tuple(part for _, part in published))


@contextmanager
def learner(count):
    with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
        ranks = list(
            pool.map(lambda i: stack.enter_context(in_process(Inspected, i, "127.0.0.1", SECRET)), range(count))
        )
        group, at = Ranks(ranks), ranks[0].open()
        group.each(lambda rank, index: rank.join(group.spec("."), at, index))
        yield group
