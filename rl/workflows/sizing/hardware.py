"""A cluster's GPUs, as the user describes them: `16xH100`, `2x8xA100-40GB`, `4x48GB`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rl.core.errors import UserError
from rl.learner.memory import GIB
from rl.orchestrator.cluster import Cluster

# GiB that a card reports, which for many is less than its name says. The first size is the default.
CARDS: dict[str, dict[int, float]] = {
    "H100": {80: 79.6},
    "H100 NVL": {94: 93.5},
    "H200": {141: 140.4},
    "H800": {80: 79.6},
    "H20": {96: 95.5},
    "GH200": {96: 95.5},
    "B200": {180: 179.0},
    "A100": {80: 80.0, 40: 40.0},
    "A800": {80: 80.0, 40: 40.0},
    "L40S": {48: 45.0},
    "L40": {48: 45.0},
    "A40": {48: 45.0},
    "A6000": {48: 48.0},
    "L4": {24: 22.5},
    "A10G": {24: 22.5},
    "A10": {24: 22.5},
    "RTX 5090": {32: 31.8},
    "RTX 4090": {24: 24.0},
    "RTX 3090": {24: 24.0},
}
_PER_NODE = 8
_MOST_PER_NODE, _MOST_GPUS, _MOST_GIB = 72, 16384, 1024
_PLENTY = 1e6
_EXAMPLES = "Write it as 8xH100, 2x8xA100-40GB (two nodes), or with the size of any other card, as 4x48GB."

# A word begins after anything but a letter or digit, or after the x that multiplies it.
_START, _END = r"(?<![a-wyz\d.])", r"(?![a-wyz\d])"
_SIZE = re.compile(rf"{_START}(\d+(?:\.\d+)?) ?(?:gib|gb|g){_END}")
_DECORATION = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\d?e?|gpus?|\bof\b")


@dataclass(frozen=True)
class Hardware:
    """Nodes with GPUs of one kind."""

    nodes: tuple[int, ...]
    """The GPUs of each node, largest first."""
    gpu_bytes: float
    card: str = ""
    """Its name, if it is a known one."""

    @classmethod
    def parse(cls, text: str, per_node: int | None = None) -> "Hardware":
        counts, card, gib = _read(text)
        if len(counts) == 2:
            if per_node not in (None, counts[1]):
                raise UserError(
                    f"--gpus {text} has {counts[1]} on a node, but --gpus-per-node is {per_node}.\nGive one."
                )
            counts, per_node = [counts[0] * counts[1]], counts[1]
        per_node = _PER_NODE if per_node is None else per_node
        if not 1 <= per_node <= _MOST_PER_NODE:
            raise UserError(f"--gpus {text}: a node cannot have {per_node} GPUs.\nUse 1 to {_MOST_PER_NODE}.")
        if not 1 <= counts[0] <= _MOST_GPUS:
            raise UserError(f"--gpus {text}: the count must be from 1 to {_MOST_GPUS:,}.\n{_EXAMPLES}")
        return cls(_filled(counts[0], per_node), gib * GIB, card)

    @classmethod
    def of(cls, cluster: Cluster) -> "Hardware":
        nodes = sorted((int(node["GPU"]) for node in cluster.nodes if node.get("GPU", 0) >= 1), reverse=True)
        if not nodes or not cluster.gpu_bytes:
            lack = "the size of the GPUs here cannot be found" if nodes else "there is no GPU here"
            raise UserError(f"--plan needs to know the GPUs, and {lack}.\nName those to plan for, as in --gpus 8xH100.")
        return cls(tuple(nodes), cluster.gpu_bytes)

    @property
    def count(self) -> int:
        return sum(self.nodes)

    def with_count(self, count: int) -> "Hardware":
        """More of the same. A single small node grows to the usual size first."""
        per_node = self.nodes[0] if len(self.nodes) > 1 else max(self.nodes[0], _PER_NODE)
        return replace(self, nodes=_filled(count, per_node))

    def with_card(self, card: str) -> "Hardware":
        return replace(self, card=card, gpu_bytes=next(iter(CARDS[card].values())) * GIB)

    def cluster(self, resources: Iterable[str] = (), is_local: bool = False) -> Cluster:
        """Nothing but the GPUs is known, so every node gets plenty of CPUs, and of the custom `resources`."""
        others = dict.fromkeys(("CPU", *resources), _PLENTY)
        nodes = [others | {"GPU": float(count)} for count in self.nodes]
        return Cluster(nodes, False, "", self.gpu_bytes, is_local, is_described=True)

    def __str__(self) -> str:
        kind = self.card or ("GPU" if self.count == 1 else "GPUs")
        nodes = f" on {len(self.nodes)} nodes" if len(self.nodes) > 1 else ""
        return f"{self.count} {kind} of {self.gpu_bytes / GIB:.1f} GiB{nodes}"


def _filled(count: int, per_node: int) -> tuple[int, ...]:
    return tuple(min(per_node, count - first) for first in range(0, count, per_node))


def _read(text: str) -> tuple[list[int], str, float]:
    """One count or two, the card's name if it is known, and its GiB."""
    rest, size = _DECORATION.sub(" ", text.lower().replace("_", "-")), None
    if found := _SIZE.search(rest):
        rest, size = _without(rest, found), float(found[1])

    card = ""
    for name in sorted(CARDS, key=len, reverse=True):
        spelling = name.removeprefix("RTX ").lower().replace(" ", "[ -]?")
        if found := re.search(rf"{_START}{spelling}s?(?:-(\d\d+))?{_END}", rest):  # As in A100-40.
            rest, card = _without(rest, found), name
            size = float(found[1]) if found[1] else size
            break

    words = [word for word in re.split(r"[x×*:\s-]+", rest) if word]  # noqa: RUF001  People type that sign.
    counts = [int(word) for word in words if word.isdecimal()]
    unknown = [word for word in words if not word.isdecimal()]
    is_name = all(re.fullmatch(r"[a-z]+\d*[a-z]*", word) for word in unknown)
    if len(counts) > 2 or text.lstrip().startswith("-") or (unknown and (card or not is_name)):
        raise UserError(f"--gpus {text} is not a count and one kind of GPU.\n{_EXAMPLES}")
    if size is None and not card:
        lack = "this kind of GPU is not known" if unknown else "the kind of GPU is missing"
        raise UserError(f"--gpus {text}: {lack}.\n{_EXAMPLES} Known kinds: {', '.join(CARDS)}.")
    if size is None:
        return counts or [1], card, next(iter(CARDS[card].values()))
    if not 1 <= size <= _MOST_GIB:
        raise UserError(f"--gpus {text}: no GPU has {size:g} GB.\nGive the memory of one GPU, as in 4x48GB.")
    return counts or [1], card, CARDS.get(card, {}).get(round(size), size)


def _without(text: str, found: re.Match[str]) -> str:
    return f"{text[: found.start()]} {text[found.end() :]}"
