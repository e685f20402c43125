"""Runs one of our recipes in TRL's GRPOTrainer: same model, dtype, tasks in the same order, batch and grader.

    python -m benchmarks.trl_peer RECIPE [key=value ...]

It writes `metrics.jsonl` and `evals.jsonl` to the recipe's run folder.
"""

import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import rl
from rl.config.recipe import Recipe
from rl.core.heap import reuse_freed_memory
from rl.data.mixture import Mixture
from rl.orchestrator.cluster import this_machine
from rl.orchestrator.placement import choose_device
from rl.runs.storage.files import append_lines
from rl.workflows.loading import load_recipe
from rl.workflows.stage import prepare_stage


class Clock(TrainerCallback):
    """Times each step, and evaluates between them as a run of ours does, but not before the first."""

    def __init__(self, run: Path, every: int, tasks: list[rl.Task], grader: Any, reply_tokens: int) -> None:
        self._run, self._every, self._tasks, self._grader, self._reply_tokens = run, every, tasks, grader, reply_tokens
        self.tokens = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._last = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, processing_class: Any, **_: Any) -> None:
        row = {"step": state.global_step, "step_s": time.monotonic() - self._last, "completion_tokens": self.tokens}
        append_lines(self._run / "metrics.jsonl", [row])
        if self._tasks and state.global_step % self._every == 0:
            score = self._evaluate(model.eval(), processing_class)
            elapsed_s = time.time() - psutil.Process().create_time()
            append_lines(
                self._run / "evals.jsonl", [{"step": state.global_step, "score": score, "elapsed_s": elapsed_s}]
            )
        self._last, self.tokens = time.monotonic(), 0

    def _evaluate(self, model: Any, tokenizer: Any) -> float:
        tasks, total = sorted(self._tasks, key=lambda task: len(str(task.messages))), 0.0
        tokenizer.padding_side = "left"
        for start in range(0, len(tasks), 30):
            batch = tasks[start : start + 30]
            inputs = tokenizer.apply_chat_template(
                [task.messages for task in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            ids = model.generate(**inputs, do_sample=False, max_new_tokens=self._reply_tokens, use_cache=True)
            replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            total += sum(self._grader(rl.Episode.from_text(*pair)) for pair in zip(batch, replies, strict=True))
        return total / len(tasks)


def settings(recipe: Recipe) -> dict[str, Any]:
    """What each of TRL's trainers gets."""
    return {
        "output_dir": recipe.run_dir,
        "max_steps": recipe.steps,
        "learning_rate": recipe.learner.lr.value,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        # As for us: products in bfloat16, and master weights in float32.
        "bf16": choose_device(recipe.device, recipe.dtype, this_machine())[1] == "bfloat16",
        "use_cpu": True,
        "model_init_kwargs": {"dtype": torch.float32},
        "save_strategy": "no",
        "report_to": "none",
        "seed": recipe.seed,
    }


def main() -> None:
    reuse_freed_memory()  # As our learner does.
    recipe = load_recipe(sys.argv[1], sys.argv[2:])
    prepared, algorithm, run = prepare_stage(recipe), recipe.algorithm, Path(recipe.run_dir)
    ((name, tasks),) = prepared.train.items()
    (grader,) = (config.plugin.build() for config in recipe.envs[name].graders.values())
    mixture = Mixture({name: tasks.ids}, recipe.seed)
    draws = [mixture.draw({name: 1}) for _ in range(recipe.steps * algorithm.groups_per_step)]

    clock = Clock(run, recipe.eval.every, prepared.held_out.get(name, []), grader, recipe.rollout.max_new_tokens)

    def reward(
        completions: list[list[rl.Message]], completion_ids: list[list[int]], task: list[str], **_: Any
    ) -> list[float]:
        clock.tokens += sum(map(len, completion_ids))
        replies = (completion[0]["content"] for completion in completions)
        return [grader(rl.Episode.from_text(tasks[i], reply)) for i, reply in zip(task, replies, strict=True)]

    run.mkdir(parents=True, exist_ok=True)
    config = GRPOConfig(
        num_generations=algorithm.group_size,
        # A group at a time pads least, and fits in memory without gradient checkpointing.
        per_device_train_batch_size=algorithm.group_size,
        gradient_accumulation_steps=algorithm.groups_per_step,
        max_completion_length=recipe.rollout.max_new_tokens,
        temperature=recipe.rollout.temperature,
        beta=0.0,
        shuffle_dataset=False,
        **settings(recipe),
    )
    GRPOTrainer(
        model=str(prepared.model.folder()),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": tasks[d.task].messages, "task": d.task} for d in draws]),
        callbacks=[clock],
    ).train()


if __name__ == "__main__":
    main()
