"""Plugins as users of other libraries write them, and those libraries' own ways of scoring."""

import asyncio
import importlib.util
from types import SimpleNamespace

import pytest

import rl


def needs(module):
    reason = f"{module} is not there. Install launch/requirements/foreign.txt with --no-deps."
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=reason)


REWARDS = """
    import numpy as np

    def arguments(**kwargs):
        arguments.seen = kwargs
        return [0.0] * len(kwargs["prompts"])

    async def letters(completions, completion_ids, kind, log_metric, log_extra, scale=1.0, **kwargs):
        log_metric("batch", len(completions))
        log_extra("tokens", [len(ids) for ids in completion_ids])
        return [scale * sum(map(str.isalpha, c)) if k == "words" else None for c, k in zip(completions, kind)]

    def late(completions, trainer_state, **kwargs):
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0):
        right = np.bool_(solution_str.endswith(ground_truth))
        value = right + len(solution_str) / extra_info["scale"] + bonus * (data_source == "sums")
        return {"score": value, "acc": right, "pred": solution_str}
"""

TASKSET = """
    import itertools
    import verifiers.v1 as vf

    class Data(vf.TaskData):
        answer: str

    class Knobs(vf.TaskConfig):
        scale: float = 10.0

    class Echo(vf.Task[Data, vf.State, Knobs]):
        async def finalize(self, trace, runtime):
            trace.info["size"] = len(trace.last_reply)

        @vf.stop
        async def once(self, trace: vf.Trace) -> bool:
            return trace.num_turns >= 1

        @vf.reward(weight=2.0)
        async def right(self, trace):
            return trace.last_reply == self.data.answer

        @vf.reward(weight=0.5)
        async def form(self, trace):
            return {"size": trace.info["size"] / self.config.scale, "whole": not trace.is_truncated}

        @vf.metric
        async def messages(self, trace):
            return len(trace.messages)

    class Config(vf.TasksetConfig):
        start: int = 0
        task: Knobs = Knobs()

    class Echoes(vf.Taskset[Echo, Config]):
        INFINITE = True

        def load(self):
            for n in itertools.count(self.config.start):
                yield Echo(Data(prompt=f"Say {n}", system_prompt="Obey.", answer=str(n)), self.config.task)

    __all__ = ["Echoes"]
"""


def reply(task, text, ids=(), **fields):
    return rl.Episode(task, [rl.Call(text, messages=task.messages, sampled_ids=list(ids), **fields)])


def trl_rewards(function, row, texts, ids):
    """From the method with which TRL's trainer calls reward functions. NaN where one does not apply."""
    import torch
    from trl import GRPOTrainer

    async def run():
        trainer = SimpleNamespace(
            accelerator=SimpleNamespace(device=torch.device("cpu"), is_main_process=True),
            args=SimpleNamespace(report_to=[]),
            state=SimpleNamespace(global_step=0),
            environments=None,
            reward_funcs=[function],
            reward_processing_classes=[None],
            reward_func_names=["reward"],
            async_loop=asyncio.get_running_loop(),
            _log_completion_extra=lambda *_: None,
            _log_metric=lambda *_: None,
        )
        chats = [[{"role": "assistant", "content": text}] for text in texts]
        batch = [row] * len(texts), [row["prompt"]] * len(texts), texts if isinstance(row["prompt"], str) else chats
        return await asyncio.to_thread(GRPOTrainer._calculate_rewards, trainer, *batch, ids)

    importlib.import_module("accelerate").PartialState()
    return asyncio.run(run())[:, 0].tolist()


def verifiers_reward(task, text, finish_reason="stop"):
    """From a trace written out node by node, with none of the adapter's code."""
    import verifiers.v1 as vf

    trace = vf.Trace(
        task=vf.TraceTask(type="Echo", data=task.data),
        agent=vf.AgentInfo(config=vf.AgentConfig()),
        nodes=[
            vf.MessageNode(message=vf.UserMessage(content=task.data.prompt)),
            vf.MessageNode(parent=0, message=vf.AssistantMessage(content=text), sampled=True),
        ],
        calls=[vf.ModelCall(node=1, finish_reason=finish_reason)],
    )
    asyncio.run(task.finalize(trace, None))
    asyncio.run(task.score(trace))
    return trace.reward
