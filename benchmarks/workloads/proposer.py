"""A scripted proposer: it sorts the last candidate's failures into kinds, and has a fixed remedy for each."""

import json
import os
import re
from pathlib import Path

# The examples become earlier turns. A message is never its own example, so the search's scores are not from memory.
TEMPLATE = """def conversation(text):
    import re

    def words(message):
        return set(re.findall("[a-z]{{3,}}", message.lower()))

    examples = [example for example in json.load(open("examples.json")) if example[0] != text]
    {choice}
    turns = [{{"role": "system", "content": QUESTION}}]
    for message, topic in examples:
        turns += [{{"role": "user", "content": message}}, {{"role": "assistant", "content": topic}}]
    return [*turns, {{"role": "user", "content": text}}]


def main"""
ONE_OF_EACH = "examples = list({example[1]: example for example in examples}.values())"
NEAREST = (
    "examples = sorted(examples, key=lambda e: len(words(e[0]) & words(text)) / len(words(e[0]) | words(text)))[-{}:]"
)


def main() -> None:
    history, candidate = Path(os.environ["RL_HISTORY"]), Path(os.environ["RL_CANDIDATE"])
    last = max(history.glob("*/traces.jsonl"))
    traces = [json.loads(line) for line in last.read_text().splitlines()]
    examples = [(trace["messages"][-1]["content"], trace["data"]["answer"]) for trace in traces]
    failed = [trace["output"].strip().lower() for trace in traces if not trace["reward"]]
    malformed = sum(output not in dict(examples).values() for output in failed)
    print(f"{len(failed)} of {len(traces)} failed, {malformed} of them by not naming one topic.")
    shown = (len(traces[0]["calls"][0]["messages"]) - 1) // 2
    if not shown and malformed > len(failed) / 2:
        print("Showing the form of an answer.")
        choice = ONE_OF_EACH
    elif "sorted" not in (last.parent / "source" / "harness.py").read_text():
        print("Showing the most similar messages.")
        choice = NEAREST.format(4)
    else:
        print("Trying half as many examples.")
        choice = NEAREST.format(max(1, shown // 2))
    source = (candidate / "harness.py").read_text()
    new = re.sub(r"def conversation.*\ndef main", lambda _: TEMPLATE.format(choice=choice), source, flags=re.DOTALL)
    (candidate / "harness.py").write_text(new)
    (candidate / "examples.json").write_text(json.dumps(examples))


if __name__ == "__main__":
    main()
