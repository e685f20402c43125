"""A whole run in a few seconds: Inflight's advantages and objective on a plain model, without actors or files.

It is for comparing many settings. `forced` repeats the comparisons that matter with `rl train` itself.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import rl
from benchmarks.staleness.tasks import Problem, prompt_ids
from rl.algorithms.credit import advantages_of
from rl.algorithms.objective import PolicyObjective
from rl.config.recipe import Recipe
from rl.data.mixture import Mixture
from rl.orchestrator.staleness import StalenessController


@dataclass
class Sampled:
    """Replies on the right of prompts that are padded on the left. Shapes: [episodes, tokens]."""

    ids: Tensor
    attended: Tensor
    logprobs: Tensor
    mask: Tensor
    rewards: np.ndarray
    step: int


class Replay:
    """Each batch trains exactly `max_staleness` steps after it was sampled, except the first few, which are younger."""

    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        self._problem, self._recipe = problem, recipe
        self._model = transformers.AutoModelForCausalLM.from_pretrained(recipe.model)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)
        self._words = self._tokenizer.convert_ids_to_tokens(range(len(self._tokenizer)))
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 0, recipe.learner.betas, 1e-8, 0, fused=True)
        algorithm = recipe.algorithm
        self._advantage = algorithm.advantage.plugin.build()
        self._objective = PolicyObjective(
            algorithm.loss.plugin, 1, algorithm.correction and algorithm.correction.plugin
        )

    def run(self) -> dict[str, Any]:
        """The held-out reward at each evaluation, and each step's drift and staleness."""
        recipe, size, rollout = self._recipe, self._recipe.algorithm.group_size, self._recipe.rollout
        tasks = {task.id: task for task in self._problem.train}
        order, random = Mixture({"task": list(tasks)}, recipe.seed), torch.Generator().manual_seed(recipe.seed)
        controller = StalenessController(rollout.max_drift, rollout.staleness_ceiling)
        waiting: deque[Sampled] = deque()
        result: dict[str, Any] = {"scores": [self._evaluate()], "drift": [], "staleness": []}
        for step in range(recipe.steps):
            bound = controller.bound if rollout.max_staleness == "auto" else rollout.max_staleness
            while len(waiting) <= min(bound, recipe.steps - 1 - step):
                drawn = [tasks[order.draw({"task": 1}).task] for _ in range(recipe.algorithm.groups_per_step)]
                waiting.append(self._sample([task for task in drawn for _ in range(size)], random, step))
            batch = waiting.popleft()
            if (drift := self._update(batch, step)) is not None:
                controller.observe(drift, step - batch.step)
                result["drift"].append(drift)
            result["staleness"].append(step - batch.step)
            if (step + 1) % recipe.eval.every == 0:
                result["scores"].append(self._evaluate())
        return result

    def _evaluate(self) -> float:
        random = torch.Generator().manual_seed(self._recipe.seed)
        return float(self._sample(self._problem.held_out, random, 0).rewards.mean())

    @torch.inference_mode()
    def _sample(self, tasks: list[rl.Task], random: torch.Generator, step: int) -> Sampled:
        prompts = {task.id: prompt_ids(self._tokenizer, task) for task in {task.id: task for task in tasks}.values()}
        rows = [torch.tensor(prompts[task.id]) for task in tasks]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left")
        attended = torch.nn.functional.pad(ids >= 0, (0, self._problem.max_new_tokens), value=True)
        ids, cache, logprobs = ids.clamp(min=0), None, []
        for _ in range(self._problem.max_new_tokens):
            new = ids if cache is None else ids[:, -1:]
            output = self._model(new, attended[:, : ids.shape[1]], past_key_values=cache, logits_to_keep=1)
            cache, scores = output.past_key_values, output.logits[:, -1].log_softmax(dim=1)
            token = torch.multinomial(scores.exp(), 1, generator=random)
            ids = torch.cat([ids, token], dim=1)
            logprobs.append(scores.gather(1, token))
        replies = ids[:, -len(logprobs) :]
        is_end = replies == self._tokenizer.eos_token_id
        mask = is_end.cumsum(dim=1) - is_end.int() == 0
        words = [[self._words[i] for i in reply if i >= 0] for reply in replies.where(mask & ~is_end, -1).tolist()]
        rewards = np.array([self._problem.reward(task, reply) for task, reply in zip(tasks, words, strict=True)])
        return Sampled(ids, attended, torch.cat(logprobs, dim=1) * mask, mask, rewards, step)

    def _update(self, batch: Sampled, step: int) -> float | None:
        """Returns the drift, unless every group is tied."""
        recipe, length = self._recipe, self._problem.max_new_tokens
        groups = batch.rewards.reshape(-1, recipe.algorithm.group_size)
        advantages = torch.tensor(np.concatenate([advantages_of(self._advantage, group) for group in groups])).float()
        if not (has_signal := advantages != 0).any():
            return None
        ids, mask = batch.ids[has_signal], batch.mask[has_signal]
        logits = self._model(
            ids[:, :-1], batch.attended[has_signal, :-1], logits_to_keep=length, use_cache=False
        ).logits
        logprobs = logits.log_softmax(dim=2).gather(2, ids[:, -length:, None])[:, :, 0] * mask
        divisors = {
            "tokens": batch.mask.sum(),
            "sequences": len(batch.mask) * mask.sum(dim=1, keepdim=True),
            "constant": batch.mask.numel(),
        }
        tokens = {
            "logprobs": logprobs,
            "sampling_logprobs": batch.logprobs[has_signal],
            "advantages": advantages[has_signal, None] * mask,
            "entropy": torch.zeros_like(logprobs),
            "mask": mask,
            "weight": mask / divisors[recipe.algorithm.normalise],
        }
        loss, statistics = self._objective(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), recipe.learner.max_grad_norm or torch.inf)
        self._optimizer.param_groups[0]["lr"] = recipe.learner.lr.at(step, recipe.steps)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return statistics["drift"][mask].mean().item()
