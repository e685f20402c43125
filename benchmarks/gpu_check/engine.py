"""An engine beside the learner: they must agree, also after an update, and together they must learn."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check.learner import plain_logprobs, tuned
from benchmarks.gpu_check.report import Failed, Report, name_of, require, working_dtype
from benchmarks.synthetic import Adam, PolicyGradient, config_of, random_model
from rl.algorithms.credit import weigh
from rl.core.errors import TransferFault
from rl.core.sequences import Path, Sequence
from rl.engine.protocol import Backend, EngineSpec, Request, Sampling, Token
from rl.engine.transformers_backend import TransformersBackend
from rl.learner.step import Division, accumulate
from rl.models.files import ModelFiles
from rl.weights.direct import Direct
from rl.weights.layout import SharedBuffer, Staged, fill
from rl.weights.naming import layout_of, streamed_tensors
from rl.weights.snapshot import DeviceSnapshot
from rl.weights.transports.ipc import IpcTransport

_GAPS = {torch.float32: 1e-4, torch.bfloat16: 0.03}
_MAX_STEPS = 1000
_serial = itertools.count()


@contextmanager
def saved_model(device: torch.device, backend: Any, **settings: Any) -> Iterator[tuple[Any, EngineSpec]]:
    model = random_model(config_of("tiny"), device, working_dtype(device), "eager")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        yield model, EngineSpec(ModelFiles(folder), backend, 256, device.type, name_of(model.dtype), **settings)


class Sampler:
    """Drives a backend as the engine does, without its threads and sockets."""

    def __init__(self, backend: Backend, model: Any) -> None:
        self._backend, self._model = backend, model
        self._layout = layout_of(model, model.dtype)
        self._staging = SharedBuffer(self._layout.size)

    def load(self) -> list[Token]:
        """The model's weights as they are now. Returns the last tokens of the old ones."""
        fill(self._staging.tensor, self._layout.slots, streamed_tensors(self._model).items())
        tokens = self._backend.drain()
        self._backend.load(Staged(self._layout, self._staging.place))
        return tokens

    def load_directly(self, damaged: bool) -> None:
        """As from a rank's device. A copy stands for the mapping, since CUDA cannot map a process's own memory."""
        snapshot = DeviceSnapshot(list(self._layout.slots), "cpu")
        fill(snapshot.buffer, self._layout.slots, streamed_tensors(self._model).items())
        share = snapshot.share()
        if damaged:
            snapshot.buffer.zero_()
        handle = _copy_to, (snapshot.buffer.numpy().tobytes(), self._model.device.type)
        self._backend.drain()
        self._backend.load(Direct(self._layout, (share._replace(ticket=handle),), IpcTransport))

    def begin(self, prompts: list[list[int]], sampling: Sampling) -> list[Request]:
        requests = [Request(str(seed), ids, sampling, seed) for ids, seed in zip(prompts, _serial, strict=False)]
        for request in requests:
            self._backend.add(request, f"after-{requests[0].id}")
        return requests

    def finish(self, requests: list[Request], tokens: list[Token]) -> list[Sequence]:
        """`tokens` are those that came so far."""
        wanted = sum(request.sampling.max_new_tokens for request in requests)
        for _ in range(_MAX_STEPS):
            if len(tokens) < wanted:
                tokens = tokens + self._backend.step()
        require(len(tokens) == wanted, f"the engine gave {len(tokens)} tokens, and not {wanted}")
        self._backend.remove([request.id for request in requests])
        return [_sequence(request, [t for t in tokens if t.request == request.id]) for request in requests]

    def sample(self, prompts: list[list[int]], sampling: Sampling) -> list[Sequence]:
        return self.finish(self.begin(prompts, sampling), [])


def _copy_to(data: bytes, device: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def _sequence(request: Request, tokens: list[Token]) -> Sequence:
    ids = np.array(request.context + [token.id for token in tokens], np.int32)
    sequence = Sequence([Path(ids, np.arange(len(request.context), len(ids)))])
    sequence.fill("sampling_logprobs", np.array([token.logprob for token in tokens]))
    return sequence


@torch.no_grad()
def _gaps(model: Any, sequences: list[Sequence]) -> np.ndarray:
    """Shape: [sequences, tokens]."""
    return np.abs([plain_logprobs(model, s, 0.7).cpu().numpy() - s.fields["sampling_logprobs"] for s in sequences])


def check_updates(backend: Backend, model: Any, report: Report, limit: float | None = None) -> None:
    """Changes the weights in the middle of some replies. Each token must be of the version that it is counted for."""
    sampler, limit, sampling = Sampler(backend, model), limit or _GAPS[model.dtype], Sampling(24, 0.7)
    prompts = [list(range(5, 5 + length)) for length in (3, 20, 40, 40)]
    report.within("gap to the learner", _gaps(model, sampler.sample(prompts, sampling)).mean().item(), limit)

    requests = sampler.begin(prompts, sampling)
    tokens = [token for _ in range(8) for token in backend.step()]
    before = {name: parameter.clone() for name, parameter in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    tokens += sampler.load()
    backend.recompute()
    replies = sampler.finish(requests, tokens)
    counts = np.array([sum(token.request == request.id for token in tokens) for request in requests])
    is_old = np.arange(sampling.max_new_tokens) < counts[:, None]
    new_gaps = _gaps(model, replies)
    model.load_state_dict(before)
    old_gaps = _gaps(model, replies)
    require(min(new_gaps[is_old].mean(), old_gaps[~is_old].mean()) > limit, "the update changed too little")
    report.within("gap before an update in flight", old_gaps[is_old].mean().item(), limit)
    report.within("gap after it", new_gaps[~is_old].mean().item(), limit)
    first_new = new_gaps[np.arange(len(counts)), counts]
    report.within("gap at its first token", first_new.mean().item(), 3 * limit)

    try:
        sampler.load_directly(damaged=True)
        raise Failed("damaged weights were accepted")
    except TransferFault:
        sampler.load_directly(damaged=False)
    backend.set_asleep(True)
    backend.set_asleep(False)
    replies = sampler.sample(prompts, sampling)
    report.within("gap after a fault, a load from the device and a sleep", _gaps(model, replies).mean().item(), limit)
    scores = backend.score(replies[0].paths[0].ids.tolist())
    for _ in range(_MAX_STEPS):
        if not scores.done():
            backend.step()
    errors = scores.result(0)[-len(replies[0]) :] - plain_logprobs(model, replies[0], 1.0).detach().cpu().numpy()
    report.within("gap in scoring", np.abs(errors).mean().item(), limit)


def transformers_engine(device: torch.device, report: Report) -> None:
    with saved_model(device, "transformers", float32_logits=True) as (model, spec):
        check_updates(TransformersBackend(spec), model, report)


def learning(device: torch.device, report: Report) -> None:
    """The reward is the share of a reply's tokens that are in the vocabulary's lowest quarter."""
    with saved_model(device, "transformers") as (model, spec):
        sampler = Sampler(TransformersBackend(spec), model)
    scorer, rewards, gaps = tuned(model, device, report), list[float](), list[float]()
    optimizer, prompts = Adam(scorer, 3e-3), [[group, 9, 8, 7] for group in range(4) for _ in range(8)]
    while len(rewards) < 60 and max(rewards, default=0) < 0.7:
        sequences = sampler.sample(prompts, Sampling(8))
        scores = np.array([(s.paths[0].ids[4:] < model.config.vocab_size // 4).mean() for s in sequences]).reshape(4, 8)
        for sequence, advantage in zip(sequences, (scores - scores.mean(axis=1, keepdims=True)).flat, strict=True):
            sequence.fill("advantages", advantage)
        sums = accumulate(scorer, weigh(sequences), PolicyGradient(), optimizer.backward, Division(2048))
        optimizer.step()
        sampler.load()
        rewards.append(scores.mean().item())
        gaps.append(sums["gap"] / sums["tokens"])
    report.figures["rewards"] = rewards
    report.say(f"reward {rewards[0]:.2f} to {rewards[-1]:.2f} in {len(rewards)} steps")
    require(rewards[-1] >= 0.7, "the reward did not reach 0.7")
    report.within("gap between engine and learner", fmean(gaps), _GAPS[model.dtype])
