"""The bytes of a bfloat16 update at a rate of 1e-6, against the full weights.

python -m benchmarks.deltas

The model is SmolLM2-135M-Instruct, and the gradients are those of GSM8K's solutions. Master weights start anywhere
between two bfloat16 values, as they are after long training. On the grid, early updates would change almost nothing.
"""

import itertools
import time

import torch
from transformers import AutoModelForCausalLM

import rl
from benchmarks.data import public_data
from benchmarks.measure import spread
from benchmarks.scaling import MODEL
from rl.models.files import ModelFiles
from rl.weights.manifest import WeightManifest
from rl.weights.naming import layout_of
from rl.weights.publisher import Publisher
from rl.weights.receiver import Receiver
from tests.support.helpers import SECRET


def main() -> None:
    files = ModelFiles.find(MODEL)
    masters, tokenizer = AutoModelForCausalLM.from_pretrained(files.folder(), dtype="float32"), files.tokenizer()
    torch.manual_seed(0)
    for parameter in masters.parameters():
        parameter.data = (parameter.data.view(torch.int32) + torch.randint(1 << 16, parameter.shape).int()).view(
            torch.float32
        )
    optimizer, layout = (
        torch.optim.AdamW(masters.parameters(), 1e-6, weight_decay=0),
        layout_of(masters, torch.bfloat16),
    )
    publisher, receiver, ratios, times = Publisher("127.0.0.1", SECRET), Receiver(SECRET, deltas="always"), [], []
    for version, (_, row) in enumerate(itertools.islice(rl.read_rows(public_data("gsm8k/train.jsonl")), 6)):
        part = publisher.publish(list(layout.slots), masters.named_parameters())
        manifest = WeightManifest(version, layout, (part,))
        began = time.perf_counter()
        ratios.append(layout.size / receiver.fetch(manifest))
        times.append(time.perf_counter() - began)
        assert receiver.buffer
        for name, tensor in layout.tensors(receiver.buffer.tensor):
            assert torch.equal(tensor.view(torch.int16), masters.get_parameter(name).bfloat16().view(torch.int16))
        ids = tokenizer(f"{row['question']}\n{row['answer']}", return_tensors="pt").input_ids
        masters(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(
        f"deltas: {spread(ratios[1:], 0)} times fewer bytes than {layout.size / 2**20:.0f} MiB, bit-exact; "
        f"{spread(times[1:])} s on loopback, against {times[0]:.2f} s in full"
    )


if __name__ == "__main__":
    main()
