"""Taking the ledger back to a checkpoint, without reading or rewriting what stays."""

import tracemalloc

import pytest

from rl.runs.folder import RunFolder
from rl.runs.storage.files import read_lines


@pytest.mark.parametrize("cut_off", ["", '{"step": 7, "ta'])
@pytest.mark.parametrize("step", [-1, 1, 3, 4, 6])
def test_later_lines_move_to_discarded_and_one_that_was_cut_off_goes(tmp_path, step, cut_off):
    run, lines = RunFolder(tmp_path), [{"step": n, "task": "x" * k} for n in (1, 2, 4, 6) for k in range(n)]
    run.append("ledger", lines)
    with (tmp_path / "ledger.jsonl").open("a") as file:
        file.write(cut_off)
    run.rewind(step)
    run.append("ledger", [{"step": 9}])
    assert run.rows("ledger") == [*(line for line in lines if line["step"] <= step), {"step": 9}]
    assert list(read_lines(tmp_path / "discarded/001/ledger.jsonl")) == [line for line in lines if line["step"] > step]


def test_a_long_ledger_is_not_held_in_memory(tmp_path):
    (tmp_path / "ledger.jsonl").write_text("".join(f'{{"step": {step}}}\n' * 1000 for step in range(1, 201)))
    tracemalloc.start()
    RunFolder(tmp_path).rewind(199)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 and (tmp_path / "ledger.jsonl").read_text().count("\n") == 199_000
