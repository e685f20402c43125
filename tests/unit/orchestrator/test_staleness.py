"""`max_staleness: auto`, and the scheduler under a bound that changes."""

import random
from collections import deque

import pytest

from rl.orchestrator.scheduler import Scheduler
from rl.orchestrator.staleness import StalenessController


def steered(controller, drift_at, steps=150):
    """The bounds, where a batch's staleness is the bound of the time when it was sampled."""
    waiting, bounds = deque(), []
    for step in range(steps):
        waiting.extend([step] * (controller.bound + 1 - len(waiting)))
        staleness = step - waiting.popleft()
        controller.observe(drift_at(step, staleness), staleness)
        bounds.append(controller.bound)
    return bounds


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_it_settles_where_the_drift_meets_the_target_however_drift_grows(power):
    bounds = steered(StalenessController(0.05, 32), lambda _, staleness: 0.05 * (staleness / 10.5) ** power)
    assert set(bounds[-30:]) <= {9, 10}


def test_it_stays_between_one_and_the_ceiling_and_follows_a_policy_that_speeds_up():
    bounds = steered(StalenessController(0.05, 8), lambda step, staleness: (0, 1)[step >= 50] * staleness**2)
    assert bounds[:8] == [1, 2, 3, 4, 5, 6, 7, 8] and bounds[49] == 8 and set(bounds[52:]) == {1}


def test_it_resumes_under_a_lower_ceiling():
    steered(before := StalenessController(0.05, 8), lambda *_: 0)
    (after := StalenessController(0.05, 3)).restore(before.state())
    assert after.bound == 3


@pytest.mark.parametrize("seed", range(40))
def test_no_group_trains_beyond_the_bound_that_it_was_given_and_no_change_stalls_the_run(seed):
    rng, scheduler, running, due = random.Random(seed), Scheduler(3, 1, 40), {}, {}
    while scheduler.taken < 40:
        while scheduler.room(scheduler.taken):
            group = len(due)
            running[group], due[group] = scheduler.taken, scheduler.taken + scheduler.max_staleness
            scheduler.start(group, scheduler.taken)
        if rng.random() < 0.3 or not running:
            batch = scheduler.take()
            assert batch or running
            assert all(scheduler.taken - 1 <= due[group] for group in batch or ())
            scheduler.max_staleness = rng.randint(1, 6) if batch else scheduler.max_staleness
        else:
            group = rng.choice(list(running))
            began = running.pop(group)
            due[group] = max(due[group], began + scheduler.max_staleness)
            scheduler.finish(group, began)
    assert len(due) == 120
