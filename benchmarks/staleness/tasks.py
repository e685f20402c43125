"""Two tasks, each with a small model that already does it badly, as a pretrained model would."""

import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import rl
from benchmarks.data import ROOT, write_workloads

FOLDER = ROOT / "runs" / "benchmark-data"
WALK_STEPS = 32
_UNKNOWN, _END, _ASK = "<unknown>", "<end>", "<ask>"
_PLACES, _MAPS = 16, 32
_LONGEST_MESSAGE = 20


@dataclass(frozen=True)
class Problem:
    """A task of the benchmark. Prompts and replies are words with spaces between them, and each word is a token."""

    name: str
    train: list[rl.Task]
    held_out: list[rl.Task]
    max_new_tokens: int
    reward: Callable[[rl.Task, list[str]], float]
    demonstrate: Callable[[random.Random], tuple[rl.Task, list[str]]]
    """Gives one example for the model's supervised start."""
    supervised_steps: int

    def model_folder(self) -> Path:
        folder = FOLDER / f"staleness-{self.name}"
        if not (folder / "model.safetensors").exists():
            _pretrain(self, folder)
        return folder


def topics() -> Problem:
    """The workload `short`: name a message's topic, of six. The model has seen 60 labelled messages."""
    write_workloads()

    def tasks(split: str) -> list[rl.Task]:
        rows = [row for _, row in rl.read_rows(FOLDER / f"short-{split}.jsonl")]
        words = (re.findall(r"[a-z]+", row["text"].lower())[:_LONGEST_MESSAGE] for row in rows)
        return [rl.Task(str(n), " ".join(own), row) for n, (row, own) in enumerate(zip(rows, words, strict=True))]

    train = tasks("train")
    labelled = random.Random(0).sample(train, 60)
    answers = sorted({task.data["answer"] for task in train})

    def demonstrate(rng: random.Random) -> tuple[rl.Task, list[str]]:
        task = rng.choice(labelled)
        return task, [task.data["answer"] if rng.random() < 0.5 else rng.choice(answers)]

    return Problem("topics", train, tasks("test"), 2, _names_the_topic, demonstrate, 150)


def _names_the_topic(task: rl.Task, reply: list[str]) -> float:
    return float(reply == [task.data["answer"]])


def walk() -> Problem:
    """Walk 32 steps on one of 32 maps. The model has seen walks in which each place has its own rate of slips."""
    rng, tasks = random.Random(0), []
    places = [f"p{n}" for n in range(_PLACES)]
    for number in range(_MAPS):
        tour = rng.sample(places, _PLACES)
        following = dict(zip(tour, tour[1:] + tour[:1], strict=True))
        slips = {place: rng.uniform(0.1, 0.9) for place in places}
        for start in places:
            data = {"start": start, "following": following, "slips": slips}
            tasks.append(rl.Task(f"{number}-{start}", f"map{number} {start}", data))

    def demonstrate(rng: random.Random) -> tuple[rl.Task, list[str]]:
        task = rng.choice(tasks)
        path = [task.data["start"]]
        for _ in range(WALK_STEPS):
            has_slipped = rng.random() < task.data["slips"][path[-1]]
            path.append(rng.choice(places) if has_slipped else task.data["following"][path[-1]])
        return task, path[1:]

    return Problem("walk", tasks, tasks[::4], WALK_STEPS, _follows_the_map, demonstrate, 1500)


def _follows_the_map(task: rl.Task, reply: list[str]) -> float:
    steps = zip([task.data["start"], *reply], reply, strict=False)
    return sum(task.data["following"].get(here) == there for here, there in steps) / WALK_STEPS


PROBLEMS = {"topics": topics, "walk": walk}


def prompt_ids(tokenizer: transformers.PreTrainedTokenizerBase, task: rl.Task) -> list[int]:
    return tokenizer.encode(f"{task.messages[0]['content']} {_ASK}")


def _pretrain(problem: Problem, folder: Path) -> None:
    rng = random.Random(0)
    examples = [problem.demonstrate(rng) for _ in range(32 * problem.supervised_steps)]
    tokenizer = _tokenizer(problem, {word for _, reply in examples for word in reply})
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=128, **sizes, **ends)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for start in range(0, len(examples), 32):
        rows, labels = [], []
        for task, reply in examples[start : start + 32]:
            prompt, answer = prompt_ids(tokenizer, task), tokenizer.encode(" ".join([*reply, _END]))
            rows.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
        pad = torch.nn.utils.rnn.pad_sequence
        model(pad(rows, True), labels=pad(labels, True, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _tokenizer(problem: Problem, reply_words: set[str]) -> transformers.PreTrainedTokenizerBase:
    counts = Counter(word for task in problem.train for word in task.messages[0]["content"].split())
    words = [_UNKNOWN, _END, _ASK, *sorted(reply_words | {word for word, count in counts.items() if count > 2})]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ m.content }} {{ '<end> ' if m.role == 'assistant' else '<ask> ' }}{% endfor %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token=_UNKNOWN, eos_token=_END, pad_token=_END, chat_template=template
    )
