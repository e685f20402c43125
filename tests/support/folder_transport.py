"""A user's transport: weights go through files, in a folder that ranks and engines share."""

from pathlib import Path

import torch

import rl


class FolderTransport(rl.Transport):
    def __init__(self, folder: Path):
        self.folder = folder

    def offer(self, snapshot):
        path = self.folder / f"share-{snapshot.origin}.pt"  # Each rank's share begins at another offset.
        torch.save(snapshot.buckets(), path)
        return str(path)

    def receive(self, shares, worker):
        for share in shares:
            yield from zip(share.buckets, torch.load(share.ticket, map_location="cpu"), strict=True)
