from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulation import Simulation, World
from rl.data.mixture import Mixture
from rl.engine.router import Router
from rl.orchestrator.ledger import Ledger
from rl.orchestrator.scheduler import Scheduler
from rl.runs.analysis.balance import advice


@given(st.integers(1, 4), st.integers(0, 3), st.randoms(use_true_random=False))
def test_staleness_holds_and_every_step_fills_in_any_order_of_events(size, max_staleness, random):
    steps = 8
    scheduler, born, running, trained = Scheduler(size, max_staleness, steps), {}, [], []
    policy_step, lost = 0, 0
    while scheduler.taken < steps:
        for _ in range(scheduler.room(policy_step)):
            running.append(group := len(born))
            born[group] = policy_step
            scheduler.start(group, policy_step)
        assert scheduler.running + scheduler.ready <= (max_staleness + 1) * size
        if batch := scheduler.take():
            assert len(batch) == size
            assert all(0 <= scheduler.taken - 1 - born[group] <= max_staleness for group in batch)
            trained += batch
        elif policy_step < scheduler.taken and (not running or random.random() < 0.3):
            policy_step = random.randint(policy_step + 1, scheduler.taken)
        else:
            assert running, "nothing can happen any more"
            group = running.pop(random.randrange(len(running)))
            if lost < 5 and random.random() < 0.1:
                lost += 1
                scheduler.drop(group)
            else:
                born[group] = random.randint(born[group], policy_step)
                scheduler.finish(group, born[group])
    # Nothing was sampled in vain, and nothing was dropped for being slow.
    assert len(set(trained)) == steps * size == len(born) - lost


def test_the_learner_passes_a_slow_group_until_it_is_due_and_then_waits():
    scheduler = Scheduler(groups_per_step=1, max_staleness=1, steps=10)
    scheduler.start("slow", 0)
    scheduler.start("a", 0)
    scheduler.finish("a", 0)
    assert scheduler.take() == ["a"]
    scheduler.start("b", 1)
    scheduler.finish("b", 1)
    assert scheduler.take() is None
    scheduler.finish("slow", 0)
    assert (scheduler.take(), scheduler.take()) == (["slow"], ["b"])


def test_exhausted_data_starts_a_new_epoch_and_weights_set_the_shares():
    mixture = Mixture({"a": list("xyz"), "b": list("pq")}, seed=0)
    draws = [mixture.draw({"a": 3, "b": 1}) for _ in range(24)]
    assert len(set(draws)) == 24
    assert Counter(draw.env for draw in draws[:4]) == {"a": 3, "b": 1}
    assert Counter((draw.env, draw.task) for draw in draws) == {
        **{("a", t): 6 for t in "xyz"},
        **{("b", t): 3 for t in "pq"},
    }


def test_draws_in_flight_come_first_after_resuming():
    def ledger():
        return Ledger(Mixture({"a": list("uvwxyz")}, seed=1))

    unbroken, before, after = ledger(), ledger(), ledger()
    expected = [unbroken.draw({"a": 1}) for _ in range(8)]
    draws = [before.draw({"a": 1}) for _ in range(4)]
    before.close(draws[1])
    after.restore(before.state())
    assert [after.draw({"a": 1}) for _ in range(7)] == expected[:1] + expected[2:]


def test_groups_go_where_their_prefix_is_unless_that_leaves_the_load_uneven():
    router, engines = Router(), ["a", "b"]
    assert [router.assign(engines, 8, prefix) for prefix in "xxyzzy"] == ["a", "b", "a", "b", "b", "a"]
    assert Counter(router.assign(engines, 8, "y") for _ in range(10))["b"] >= 4
    lone = Router()
    lone.release(lone.assign(engines, 8, "x"), 8, "x")
    assert lone.busy == 0


@pytest.mark.parametrize(
    ("wait_s", "held_s", "engine_idle_s", "running", "change"),
    [
        (6, 0, 0, 8, "add rollout.engines"),
        (0, 0, 6, 8, "add learner.ranks"),
        (6, 5, 0, 8, "raise rollout.max_staleness"),
        (5, 0, 5, 0, "take turns"),
        (8, 0, 8, 8, "grading.processes"),
        (1, 0, 1, 8, "in balance"),
    ],
)
def test_the_advice_names_the_side_that_waits(wait_s, held_s, engine_idle_s, running, change):
    row = {"step_s": 10, "wait_s": wait_s, "held_s": held_s, "engine_idle_s": engine_idle_s}
    assert change in advice([row | {"groups_ready": 0, "groups_running": running}], shared=False)[1]


def test_an_engine_whose_groups_are_nearly_done_counts_as_lightly_loaded():
    router = Router()
    for engine in "aaab":
        router.assign([engine], 8)
    router.observe("a", 3)
    assert router.assign("ba", 8) == "a"


def test_in_simulation_staleness_holds_and_buys_engine_use():
    runs = [Simulation(World(engines=4, max_staleness=bound)) for bound in (0, 8)]
    (synchronous, _), (asynchronous, _) = (run.run() for run in runs)
    assert [run.worst_staleness for run in runs] == [0, 8] and asynchronous > 3 * synchronous
