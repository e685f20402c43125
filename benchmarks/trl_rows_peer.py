"""Runs an `sft` or `dpo` recipe in TRL, on the same rows in each step.

python -m benchmarks.trl_rows_peer ROWS_IN_A_PASS RECIPE [key=value ...]
"""

import sys
from pathlib import Path

import trl
from datasets import Dataset

import rl
from benchmarks.trl_peer import Clock, settings
from rl.core.heap import reuse_freed_memory
from rl.data.mixture import Mixture
from rl.workflows.loading import load_recipe
from rl.workflows.stage import prepare_stage


def main() -> None:
    reuse_freed_memory()  # As our learner does.
    at_once, recipe = int(sys.argv[1]), load_recipe(sys.argv[2], sys.argv[3:])
    prepared, stage, name = prepare_stage(recipe), recipe.stage, recipe.stage_name
    rows, order = dict(rl.read_rows(stage.train[0])), Mixture({name: list(prepared.examples)}, recipe.seed)
    drawn = [rows[order.draw({name: 1}).task] for _ in range(recipe.steps * stage.batch_size)]
    roles = {"prompt": "user"} | dict.fromkeys(
        ["completion"] if stage.use == "sft" else ["chosen", "rejected"], "assistant"
    )
    chats = [{key: [{"role": role, "content": str(row[key])}] for key, role in roles.items()} for row in drawn]
    trainer, config = (trl.SFTTrainer, trl.SFTConfig) if stage.use == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    arguments = config(
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=stage.batch_size // at_once,
        train_sampling_strategy="sequential",
        max_length=None,
        **settings(recipe),
    )
    clock, data = Clock(Path(recipe.run_dir), 1, [], None, 0), Dataset.from_list(chats)
    Path(recipe.run_dir).mkdir(parents=True, exist_ok=True)
    trainer(model=str(prepared.model.folder()), args=arguments, train_dataset=data, callbacks=[clock]).train()


if __name__ == "__main__":
    main()
