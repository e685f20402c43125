"""Prints how well `math`, `arithmetic_steps` and `ifeval` agree with public labels.

python -m benchmarks.graders [math] [steps] [ifeval]
"""

import sys
import time
from itertools import accumulate, pairwise
from typing import Any

import rl
from benchmarks.data import public_data
from rl_graders.ifeval import ifeval
from rl_graders.maths import math
from rl_graders.steps import arithmetic_steps

Row = dict[str, Any]

_HEDGES = (
    "\\boxed{%s} \\boxed{%s}",
    "The answer is $%s$ or $%s$.",
    "<answer>It is $%s$ or $%s$.</answer>",
    "答案是$%s$或$%s$。",
)


def _rows(name: str) -> list[Row]:
    return [row for _, row in rl.read_rows(public_data(name))]


def _episode(text: str, row: Row) -> rl.Episode:
    return rl.Episode.from_text(rl.Task("row", "", row), text)


def measure_math() -> None:
    rows = _rows("math500/test.jsonl")
    matched = sum(math(_episode(row["solution"], row)) for row in rows)
    print(f"MATH-500: {matched:.0f} of {len(rows)} solutions match their answers")
    pairs = pairwise(rows)
    others = [math(_episode(row["solution"], other)) for row, other in pairs if row["answer"] != other["answer"]]
    print(f"MATH-500: {sum(others):.0f} of {len(others)} match the next row's different answer")
    started = time.process_time()
    agreed = [
        math(_episode(sample["solution"], row)) == sample["is_correct"]
        for row in _rows("gsm8k/model_solutions.jsonl")
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    each_ms = 1000 * (time.process_time() - started) / len(agreed)
    print(f"GSM8K: agrees with {sum(agreed)} of {len(agreed)} labels, in {each_ms:.2f} ms of CPU time each")
    hedges = [
        math(_episode(form % pair, row))
        for row, other in pairwise(rows)
        if not math(_episode(f"\\boxed{{{other['answer']}}}", row))
        for pair in ((row["answer"], other["answer"]), (other["answer"], row["answer"]))
        for form in _HEDGES
    ]
    print(f"MATH-500: pays {sum(hedges):.0f} of {len(hedges)} hedges between a row's answer and the next row's")
    rows = _rows("hardverify_math/answers.jsonl")
    for form, template in (("bare", "%s"), ("boxed", "\\boxed{%s}")):
        for half, chosen in (("even", rows[::2]), ("odd", rows[1::2])):
            right, wrong = (
                sum(math(_episode(template % row[column], row)) for row in chosen)
                for column in ("fn_output", "tn_output")
            )
            print(f"HardVerify, {form}, {len(chosen)} {half} rows: accepts {right:.0f} right, {wrong:.0f} wrong")


def flagged_steps(row: Row) -> list[int]:
    """The steps of a ProcessBench solution that hold a claim found wrong."""
    ends = list(accumulate(len(step) + 2 for step in row["steps"]))
    spans = arithmetic_steps(_episode("\n\n".join(row["steps"]), {})).spans
    return sorted({sum(end <= span.start for end in ends) for span in spans if not span.value})


def measure_steps() -> None:
    rows = _rows("processbench/gsm8k.jsonl")
    for half, chosen in (("even", rows[::2]), ("odd", rows[1::2])):
        sound = [flagged_steps(row) for row in chosen if row["label"] < 0]
        flawed = [(row["label"], flagged_steps(row)) for row in chosen if row["label"] >= 0]
        claims = sum(len(arithmetic_steps(_episode("\n\n".join(row["steps"]), {})).spans) for row in chosen)
        print(
            f"ProcessBench, {half} rows, {claims} claims: flags {sum(map(bool, sound))} of {len(sound)} sound "
            f"solutions and {sum(bool(steps) for _, steps in flawed)} of {len(flawed)} flawed ones, "
            f"{sum(steps[:1] == [label] for label, steps in flawed)} at the labelled step and "
            f"{sum(bool(steps) and steps[0] < label for label, steps in flawed)} before it"
        )


def measure_ifeval() -> None:
    replies = {row["prompt"]: row["response"] for row in _rows("ifeval/gpt4_responses.jsonl")}
    rows = [row for row in _rows("ifeval/input_data.jsonl") if row["prompt"] in replies]
    scores = [ifeval(_episode(replies[row["prompt"]], row)) for row in rows]
    counts = [len(row["instruction_id_list"]) for row in rows]
    met = sum(score.parts["instructions"] * count for score, count in zip(scores, counts, strict=True))
    prompts = sum(score.value == 1 for score in scores)
    print(
        f"IFEval, GPT-4: {prompts / len(rows):.1%} of {len(rows)} prompts, "
        f"{met / sum(counts):.1%} of {sum(counts)} instructions"
    )


if __name__ == "__main__":
    measures = {"math": measure_math, "steps": measure_steps, "ifeval": measure_ifeval}
    for name in sys.argv[1:] or measures:
        if name not in measures:
            sys.exit(f"There is no measure named {name}. Choose from: {', '.join(measures)}.")
        measures[name]()
