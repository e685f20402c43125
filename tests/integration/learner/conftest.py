"""Ranks take seconds to start, so all of the learner's tests share them."""

import pytest
import torch

from tests.support.ranks import DEVICE, learner


def _started(count):
    if DEVICE == "cuda" and torch.cuda.device_count() < count:
        pytest.skip("NCCL needs a GPU for each rank")
    with learner(count) as ranks:
        yield ranks


@pytest.fixture(scope="package")
def one():
    yield from _started(1)


@pytest.fixture(scope="package")
def two():
    yield from _started(2)


@pytest.fixture(scope="package")
def four():
    """Only for tests that are marked `long`."""
    yield from _started(4)


@pytest.fixture(params=["one", "two"])
def ranks(request):
    return request.getfixturevalue(request.param)
