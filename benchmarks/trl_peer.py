"""Runs one of our recipes in TRL's GRPOTrainer: same model, dtype, tasks in the same order, batch and grader.

    python -m benchmarks.trl_peer RECIPE [key=value ...]

It writes `step_s` for each step to `metrics.jsonl` in the recipe's run folder.
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import rl
from rl.config.load import load_recipe
from rl.data.mixture import Mixture
from rl.runs.files import append_lines
from rl.stages.preflight import prepare


class Clock(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._last = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now = time.monotonic()
        append_lines(self._path, [{"step": state.global_step, "step_s": now - self._last}])
        self._last = now


def main() -> None:
    recipe = load_recipe(sys.argv[1], sys.argv[2:])
    prepared, algorithm, run = prepare(recipe), recipe.algorithm, Path(recipe.run_dir)
    ((name, tasks),) = prepared.train.items()
    (grader,) = (config.plugin.build() for config in recipe.envs[name].graders.values())
    mixture = Mixture({name: tasks.ids}, recipe.seed)
    draws = [mixture.draw({name: 1}) for _ in range(recipe.steps * algorithm.groups_per_step)]

    def reward(completions: list[list[rl.Message]], task: list[str], **_: Any) -> list[float]:
        replies = (completion[0]["content"] for completion in completions)
        return [grader(rl.Episode.from_text(tasks[i], reply)) for i, reply in zip(task, replies, strict=True)]

    run.mkdir(parents=True, exist_ok=True)
    config = GRPOConfig(
        output_dir=str(run),
        max_steps=recipe.steps,
        learning_rate=recipe.learner.lr.value,
        lr_scheduler_type="constant",
        num_generations=algorithm.group_size,
        # A group at a time pads least, and fits in memory without gradient checkpointing.
        per_device_train_batch_size=algorithm.group_size,
        gradient_accumulation_steps=algorithm.groups_per_step,
        gradient_checkpointing=False,
        max_completion_length=recipe.rollout.max_new_tokens,
        temperature=recipe.rollout.temperature,
        beta=0.0,
        optim="adamw_torch_fused",
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": torch.float32},
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        seed=recipe.seed,
    )
    GRPOTrainer(
        model=str(prepared.model.folder()),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": tasks[d.task].messages, "task": d.task} for d in draws]),
        callbacks=[Clock(run / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main()
