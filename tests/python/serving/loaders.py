"""Small models with loaders of our own, which do as engines' loaders do. None is an engine's."""

import contextlib

import torch

from rdmad._serving.engine import Engine
from rdmad._serving.request import Request
from tests.python.helpers import same

SHAPES = {
    "qkv.weight": (48, 32),
    "down.weight": (32, 64),
    "experts.weight": (4, 24, 32),
    "vocabulary.weight": (600,),
}
NEWEST = Request(model="m")


def checkpoint(seed, dtype=torch.bfloat16, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    made = {name: torch.randn(s, generator=generator, device="cpu") for name, s in shapes.items()}
    return {name: tensor.to(torch.get_default_device(), dtype) for name, tensor in made.items()}


def parameter(*shape, dtype=torch.bfloat16):
    return torch.nn.Parameter(torch.full(shape, -1.0).to(dtype), requires_grad=False)


class Half(torch.nn.Module):
    """One of two tensor-parallel ranks. It passes over names that it does not know."""

    def __init__(self, rank=0):
        super().__init__()
        self.rank = rank
        self.qkv, self.down = parameter(24, 32), parameter(32, 32)
        self.experts, self.vocabulary = parameter(2, 32, 24), parameter(640)

    def load_weights(self, weights):
        for name, whole in weights:
            if loader := getattr(self, "load_" + name.replace(".", "_"), None):
                loader(whole)

    def load_qkv_weight(self, whole):
        for index, part in enumerate(whole.split(16)):
            self.qkv.data.narrow(0, 8 * index, 8).copy_(part.chunk(2)[self.rank])

    def load_down_weight(self, whole):
        self.down.data.copy_(whole.narrow(1, 32 * self.rank, 32).contiguous())

    def load_experts_weight(self, whole):
        for local, expert in enumerate(whole.unbind()[2 * self.rank :][:2]):
            self.experts.data[local] = expert.t()

    def load_vocabulary_weight(self, whole):
        self.vocabulary.data[:600].copy_(whole)
        self.vocabulary.data[600:].fill_(0)


class Joins(Half):
    """One of its tensors takes more than a copy."""

    def load_down_weight(self, whole):
        self.down.data.copy_(torch.cat([whole[:, :16], whole[:, 48:]], 1))


class Watched(Engine):
    """Notes the names that each real call of the loader is given."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.calls = []
        self._is_real = False

    @contextlib.contextmanager
    def reloading(self):
        self._is_real = True
        try:
            yield
        finally:
            self._is_real = False

    def load(self, weights):
        names = []
        if self._is_real:
            self.calls.append(names)
        self.model.load_weights((names.append(name) or name, t) for name, t in weights)


def state(model):
    plain = {name: value for name, value in vars(model).items() if torch.is_tensor(value)}
    return {n: t.clone() for n, t in (model.state_dict() | plain).items()}


def cold(model, tensors):
    """The model, after its loader has had the whole tensors."""
    with torch.no_grad():
        model.load_weights((name, tensor.clone()) for name, tensor in tensors.items())
    return model


def holds(model, other):
    return same(state(model), state(other))
