"""A whole supervised run."""

from tests.support.helpers import write, write_rows
from tests.support.runs import rows, train_here


def test_a_supervised_run_learns_and_is_scored_by_an_environment(project):
    asked = range(50, 62)  # By the environment's evaluation, so these do not train.
    for name, numbers in (("chats", [*asked, *range(100, 164)]), ("held", range(70, 80))):
        write_rows(project / f"{name}.jsonl", [{"prompt": f"Guess {n}", "completion": "42"} for n in numbers])
    write(
        project / "sft.yaml",
        """
        extends: base.yaml
        steps: null
        stages: {imitate: {use: sft, train: chats.jsonl, eval: held.jsonl, batch_size: 16, epochs: 3}}
        learner: {lr: {schedule: cosine, warmup: 2}}
        """,
    )
    (project / "recipe.yaml").rename(project / "base.yaml")
    (project / "sft.yaml").rename(project / "recipe.yaml")
    train_here()
    metrics, scores = rows(project / "run", "metrics"), {}
    for row in rows(project / "run", "evals"):
        scores.setdefault(row["env"], []).append(row["score"])
    assert len(metrics) == 12 and metrics[0]["lr"] == 1.5e-3 and metrics[-1]["lr"] < 1e-4
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 2 and scores["imitate"][-1] > scores["imitate"][0] + 2
    assert scores["toy"][0] < 0.9 < scores["toy"][-1]
