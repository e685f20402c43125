"""Files as people save them, and the tasks that the `dataset` environment makes of them."""

import csv
import gzip
import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest

import rl
from rl.data import json_rows
from rl.data.limits import MAX_DEPTH, MAX_ROW_SIZE
from rl.workflows.loading import load_recipe
from rl_envs.dataset import Dataset
from tests.support.helpers import grade, public_data, write, write_rows

ROWS = [{"question": "Who, in a word?", "answer": "007"}, {"question": "Café\nprice?", "answer": "1.50"}]
CSV = 'question,answer\n"Who, in a word?",007\n"Café\nprice?",1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def tasks(path, **options):
    return list(Dataset(train=str(path), **options).tasks("train"))


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def essence(found):
    return [(task.id, task.messages, str(task.data["answer"])) for task in found]


SAVED = {
    "plain.csv": CSV,
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "semicolons.csv": "sep=;\nquestion;answer\nWho, in a word?;007\n" + '"Café\nprice?";1.50\n',
    "titled.csv": "Questions\nExported on 1 May, 2026\n,\n" + CSV + ",\n\n",
    "header.csv": CSV.replace("question,answer", " Question ,ANSWER,"),
    "spaced.csv": CSV.replace("n,a", "n, a").replace('",', '", '),
    "indexed.csv": ',question,answer\n0,"Who, in a word?",007\n1,"Café\nprice?",1.50\n',
    "tabs.tsv": 'question\tanswer\nWho, in a word?\t007\n"Café\nprice?"\t1.50\n',
    "packed.csv.gz": gzip.compress(CSV.encode("utf-16"), mtime=0),
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50").replace("\n", "\r\n\r\n").encode("utf-16"),
    "keys.jsonl": JSONL.replace('"answer"', '"Answer "'),
    "lines.json": JSONL,
    "joined.jsonl": "".join("\ufeff" + json.dumps(row, indent=2) + ",\n" for row in ROWS),
    "comma.json": json.dumps({"data": ROWS}).replace("}]", "},]"),
    "list.json": json.dumps(ROWS, indent=2),
    "held.json": json.dumps({"version": 1.25, "tags": ["a"], "items": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_is_saved_a_file_gives_the_same_tasks(tmp_path, name):
    clean = essence(tasks(write_rows(tmp_path / "clean.jsonl", ROWS)))
    path = saved(tmp_path, name, SAVED[name])
    assert essence(tasks(path)) == essence(tasks(path, prompt="{Question}")) == clean
    assert [answer for _, _, answer in clean] == ["007", "1.50"]


REFUSED = {
    "commas.csv": (CSV + "Well, what?,3\n", "line 5: the header has 2 columns"),
    "narrow.csv": ("Wort (en),Wort (de)\ntext,Text,a\ndog,Hund,b\n", "line 2: the header has 2 columns"),
    "footer.csv": (CSV + "2 rows\n", "line 5: the header has 2 columns"),
    "quote.csv": (CSV + '"Never closed,3\nNext,4\n', "line 5: the quotes in this row do not pair up"),
    "twice.csv": ("question,answer,answer\na,1,2\n", "two columns are named 'answer'"),
    "headless.csv": ("What is 1?,1\nWhat is 2?,2\n", "no prompt was found"),
    "blank.csv": (CSV + ",3\n", "line 5: its `question` is blank"),
    "empty.csv": ("question,answer\n", "has no rows"),
    "legacy.csv": (CSV.encode("cp1252"), "Save it again as UTF-8"),
    "cut.jsonl": (JSONL + '{"question": "a"\n' + JSONL, "line 3: this is not JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "this is not JSON"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "not a whole gzip file"),
    "strings.json": ('["a"]', "row 1: a row must be a JSON object"),
    "lists.json": (json.dumps({"easy": ROWS, "hard": ROWS}), "holds lists named easy, hard"),
    "chat.jsonl": ('{"messages": ["hello"]}', "messages is not a list of messages"),
    "text.parquet": (CSV, "cannot be read as Parquet"),
    "sheet.xlsx": ("PK", "Save it as CSV"),
    "deep.jsonl": ('{"a": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "line 1: this row nests more than 64"),
    "deeper.jsonl": ('{"a": ' + "[" * 100_000, "line 1: this row nests more than 64"),
    "deep.csv": ("question,a\nq," + "[" * 100_000, "line 2: this row nests more than 64"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_would_be_misread_is_refused_with_place_and_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(rl.UserError, match=f"{name}.*(?s:.*){message}"):
        tasks(saved(tmp_path, name, content))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_rows_are_read_up_to_the_size_limit_and_refused_beyond(tmp_path, suffix):
    def read(size):
        path, row = tmp_path / f"big.{suffix}", {"question": "x" * size, "answer": "1"}
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
        else:
            path.write_text(json.dumps(row) if suffix == "jsonl" else f"question,answer\n{row['question']},1\n")
        return [len(row["question"]) for _, row in rl.read_rows(path)]

    assert read(MAX_ROW_SIZE // 8) == [MAX_ROW_SIZE // 8]
    with pytest.raises(rl.UserError, match="larger than the limit of 16 MiB"):
        read(MAX_ROW_SIZE + 1)


def test_json_is_read_alike_wherever_the_window_ends(tmp_path, monkeypatch):
    rows = [{"text": "é\\" * n, "n": n + 0.125, "ok": True} for n in range(60)]
    path = saved(tmp_path, "rows.json", json.dumps({"version": 123456.5, "data": rows}, indent=1))
    for size in (10, 17, 100):  # A window holds at least a whole number.
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert [row for _, row in rl.read_rows(path)] == rows


def test_a_json_number_reads_as_typed_and_is_still_a_number(tmp_path):
    path = saved(tmp_path, "rows.jsonl", '{"price": 1.50, "all": [2.0, 1e3]}')
    (task,) = pickle.loads(pickle.dumps(tasks(path, prompt="{price} {all}")))
    price = task.data["price"]
    assert task.messages[0]["content"] == "1.50 [2.0, 1e3]"
    assert (str(price), f"{price}", f"{price:.1f}", price * 2, json.dumps(price)) == ("1.50", "1.50", "1.5", 3, "1.5")


def test_parquet_gives_the_tasks_and_rewards_of_json_lines(tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "rules": [{"words": 2}, {"ends": "!"}], "note": "first"},
        {"prompt": [{"role": "user", "content": "b", "name": "x"}], "rules": [{}, {"words": 3}], "note": None},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    lines, table = tasks(write_rows(tmp_path / "rows.jsonl", rows)), tasks(tmp_path / "rows.parquet")
    assert table == lines
    write(tmp_path / "rules.py", "def count(episode): return float(sum(map(len, episode.task.data['rules'])))")
    scores = grade(f"{tmp_path}/rules.py:count", [rl.Episode.from_text(task, "") for task in lines + table], 1)
    assert [score.value for score in scores] == [2, 1, 2, 1]


def test_csv_cells_hold_lists_and_messages(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Range?"}]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["Messages", "Test Cases", "answer"],
                [json.dumps(chat), "[1,2]", "[0,1]"],
                [repr(chat), "[see above]", '["a", "b"]'],
            ]
        )
    first, second = tasks(tmp_path / "rows.csv")
    assert first.messages == second.messages == chat
    assert (first.data["Test Cases"], first.data["test_cases"], first.data["answer"]) == ([1, 2], [1, 2], "[0,1]")
    assert (second.data["Test Cases"], second.data["answer"]) == ("[see above]", ["a", "b"])


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("one.csv", "prompt\nfirst; second\nthird; fourth\n", ["first; second", "third; fourth"]),
        ("raw.tsv", 'text\tlabel\n"No," he said\t1\nA "b"\t2\n', ['"No," he said', 'A "b"']),
    ],
)
def test_separators_and_quotes_in_text_are_text(tmp_path, name, text, prompts):
    assert [task.messages[0]["content"] for task in tasks(saved(tmp_path, name, text))] == prompts


@pytest.mark.parametrize(
    ("title", "header"),
    [
        ("", "Wort (en),Wort (de)"),
        ("", "input,Eingabe"),
        ("", "Wort (en)"),
        ("", "Word in English,Übersetzung?"),
        ("Vocabulary\n", "Wort (en),Wort (de)"),
        ("Vocabulary,\n,\n", "input,Eingabe"),
    ],
)
@pytest.mark.parametrize("first", ["question,Frage", "input,Input", "question,answer", "house,Haus", "text; word,Text"])
@pytest.mark.parametrize("newline", ["\n", "\r\r\n"])
def test_words_in_the_data_do_not_make_a_row_the_header(tmp_path, title, header, first, newline):
    names = header.split(",")
    rows = [line.split(",")[: len(names)] for line in (first, "answer,Antwort", "dog,Hund", "text,Text")]
    text = title + "".join(",".join(cells) + newline for cells in [names, *rows])
    found = [row for _, row in rl.read_rows(saved(tmp_path, "words.csv", text))]
    assert found == [dict(zip(names, cells, strict=True)) for cells in rows]


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("Text\n", "prompt,level\nWhy?,1\nHow?,2\n"),
        ("Exported,2026-05-01\n", "prompt,level\nWhy?,1\nHow?,2\n"),
        ("Quiz for the fifth class, spring\n", "question,answer\nWhy?,1\nHow?,2\n"),
        ("Author,Kim\n\n", "Frage,Antwort,Stufe\nWarum?,1,a\nWie?,2,b\n"),
        ("Author,Kim\n", "id,prompt,level\n1,Why?,a\n2,How?,b\n"),
        ("# Made by a tool, unedited\n", "prompt,level\nWhy?,a\nHow?,b\n"),
        (",Quiz\n", ",prompt\n0,Why?\n1,How?\n"),
        ("My questions\n", "question\nWhy is it?\nHow is it?\n"),
        ("Animals\nFrom the zoo\n\n", "prompt\ncat\ndog\n"),
        ("", ",Frage\n0,text\n1,Wie?\n"),
    ],
)
def test_a_clear_title_is_skipped(tmp_path, title, table):
    expected = [{name: cell for name, cell in row.items() if name} for row in csv.DictReader(table.splitlines())]
    assert [row for _, row in rl.read_rows(saved(tmp_path, "titled.csv", title + table))] == expected


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"Problem": "p", "solution": "s", "Final Answer": 0}, "p", 0),
        ({"instruction": "i", "input": "x", "output": "o"}, "i\n\nx", "o"),
        ({"conversations": [{"from": "human", "value": "h"}, {"from": "gpt", "value": "g"}]}, "h", "g"),
        ({"prompt": [{"role": "user", "content": "v"}], "reward_model": {"ground_truth": "7"}}, "v", "7"),
        ({"question": "q", "answer": " ", "solution": "s"}, "q", None),
    ],
)
def test_usual_columns_need_no_configuration_and_stay_readable(tmp_path, row, prompt, answer):
    (task,) = tasks(write_rows(tmp_path / "rows.jsonl", [row]))
    assert (task.messages, task.data.get("answer")) == ([{"role": "user", "content": prompt}], answer)
    assert all(task.data[name] == value for name, value in row.items() if name != "answer")


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("humaneval/HumanEval.jsonl", "prompt"),
        ("mbpp/sanitized.jsonl", "prompt"),
        ("ifeval/input_data.jsonl", "prompt"),
        ("gsm8k/test.jsonl", "question"),
        ("math500/test.jsonl", "problem"),
    ],
)
def test_published_rows_need_no_prompt(name, column):
    found = tasks(public_data(name))
    assert len(found) > 150
    for task in found:
        (message,) = task.messages
        assert message["content"].startswith(task.data[column])
        assert message["content"].endswith(task.data.get("test_list", [task.data[column]])[0])


def test_a_data_set_is_read_by_name_config_and_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    card = """\
        ---
        configs:
        - config_name: main
          data_files: [{split: train, path: a.jsonl}, {split: validation, path: b.jsonl}]
        - config_name: small
          data_files: [{split: train, path: b.jsonl}]
        ---
        """
    folder = write(tmp_path / "owner" / "name" / "README.md", card).parent
    train = write_rows(folder / "a.jsonl", [{"question": "a", "rules": {"x": 1}}, {"question": "b", "rules": {"y": 2}}])
    held_out = write_rows(folder / "b.jsonl", [{"question": "c", "rules": {"x": 3}}])
    env = Dataset(train="owner/name:main", eval="owner/name:main")
    assert list(env.tasks("train")) == tasks(train)
    assert list(env.tasks("eval")) == tasks("owner/name:main:validation") == tasks(held_out)
    with pytest.raises(rl.UserError, match=r"no split named test or validation.*only: train"):
        list(rl.read_rows("owner/name:small", "eval"))
    with pytest.raises(rl.UserError, match=r"cannot be loaded.*main"):
        tasks("owner/name:mian")


@pytest.mark.parametrize("typed", ["007", "1.50", "010", "1e3", "12:30", "1_000"])
def test_a_number_given_to_a_text_option_stays_as_typed(project, typed):
    write(project / "child.yaml", f"extends: recipe.yaml\nenvs:\n  toy:\n    system: {typed}\nsteps: 010\n")
    recipe = load_recipe("child.yaml", [f"rollout.stop=[{typed}]", "rollout.vllm.gpu_memory_utilization=0.50"])
    recipe = pickle.loads(pickle.dumps(recipe))
    assert (recipe.envs["toy"].plugin.build().system, recipe.rollout.stop, recipe.steps) == (typed, [typed], 10)
    assert type(recipe.rollout.vllm["gpu_memory_utilization"]) is float
