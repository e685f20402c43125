"""A run whose judge has an outage."""

import gzip

from tests.support.endpoints import endpoint, verdict
from tests.support.helpers import write
from tests.support.runs import events, rows, train_here


def test_a_run_pauses_for_an_outage_and_uses_frozen_models_by_name(project, tiny):
    write(
        project / "asking.py",
        """
        import rl

        class Asking:
            def __init__(self):
                self.model = rl.frozen_model("local")

            async def __call__(self, episode):
                reply = await self.model.chat(episode.task.messages, max_new_tokens=3)
                return rl.Score(0.0, error=reply.text)
        """,
    )
    run, outage = project / "run", []

    def answer(body):
        if len(rows(run, "metrics")) == 1 and len(outage) < 30:
            outage.append(body)
            return 503
        return verdict(body, len(body["messages"][1]["content"]) % 10)

    with endpoint(answer) as (url, _):
        output = train_here(
            f"frozen={{far: {{model: wise, url: '{url}', api_key: sk-private, retries: 0}}, local: {{model: {tiny}}}}}",
            "envs.toy.graders={judge: {use: judge, model: far, rubric: Be right.}, asks: 'asking.py:Asking'}",
            *("envs.toy.eval=null", "rollout.max_staleness=0", "steps=3"),
        )
    assert "Pausing for up to 900 s" in output and len(outage) == 30
    assert [(row["episodes"], row["failed_episodes"], row["dropped_groups"]) for row in rows(run, "metrics")] == [
        (16, 0, 0)
    ] * 3
    assert "asks" in rows(run, "metrics")[0]["envs"]["toy"]["graders"]
    assert "frozen-0" in {event["actor"] for event in events(run, "start")}
    for path in filter(lambda path: path.is_file(), run.rglob("*")):
        assert b"sk-private" not in (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
