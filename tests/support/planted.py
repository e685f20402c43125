"""`rl train` whose real actors can be held at a chosen moment, or given a fault.

TEST_PLAN maps a step to the plant that is laid when the run first gets there. A plant is a file in `plants/`.
"""

import json
import os
import sys
import time
from pathlib import Path

from rl.cli import main as rl_main
from rl.orchestrator import actors
from rl.trainer.loop import Loop


def plant(name):
    return Path(os.environ["TEST_PLANTS"]) / name


def take(name):
    """True once, in whichever process asks first."""
    try:
        plant(name).rename(plant(f"{name}.taken"))
    except FileNotFoundError:
        return False
    return True


def hold(name):
    """Until the test removes the taken plant."""
    if take(name):
        while plant(f"{name}.taken").exists():
            time.sleep(0.02)


def around(owner, name):
    def install(wrapper):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **named: wrapper(inner, *arguments, **named))

    return install


def plant_in_engine(engine):
    engine._receiver._shared_memory = False  # As on another node.

    @around(engine._receiver, "accept")
    def _(accept, chunk, kind, data):
        hold("transfer")
        if take("flip"):
            data = bytearray(data)
            data[len(data) // 2] ^= 4
        return accept(chunk, kind, memoryview(data))

    @around(engine, "_step")
    def _(step):
        step()
        if any(len(running.ids) == 3 for running in engine._running.values()):
            hold("sampling")

    kept = []

    @around(engine._backend, "load")
    def _(load, source):
        tensor = next(t for name, t in source.tensors() if "down_proj" in name)
        sent = tensor.clone()
        kept[:] = kept or [sent]
        if take("ignore") or plant("always-ignore").exists():
            tensor.copy_(kept[0])
        load(source)
        tensor.copy_(sent)


def plant_in_learner():
    from rl.learner import checkpoint_files, rank, zero

    @around(zero.Sharded, "backward")
    def _(backward, self, loss, is_last):
        backward(self, loss * (float("nan") if take("nan") else 1e5 if loss and take("spike") else 1), is_last)
        hold("training")

    @around(checkpoint_files, "_write_pieces")
    def _(write_pieces, *arguments):
        entry = write_pieces(*arguments)
        hold("save")
        return entry

    @around(rank.LearnerRank, "repeat")
    def _(repeat, self, sequences):
        return repeat(self, sequences) + (0.01 if take("miscompute") else 0)


def install():
    class Engine(actors.EngineActor):
        def start(self, spec):
            address = super().start(spec)
            plant_in_engine(self._engine)
            return address

    class Learner(actors.LearnerActor):
        def __init__(self, setup):
            super().__init__(setup)
            plant_in_learner()

    actors.CLASSES.update(engine=Engine, learner=Learner)
    plan = json.loads(os.environ["TEST_PLAN"])

    @around(Loop, "_step")
    def _(step, self):
        if name := plan.pop(str(self.step), None):
            plant(name).touch()
        return step(self)


def main():
    install()
    sys.exit(rl_main(["train", "recipe.yaml", *sys.argv[1:]]))
