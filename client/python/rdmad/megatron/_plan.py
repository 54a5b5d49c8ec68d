"""Maps views of a rank's parameters to the checkpoint, and picks the rank that pushes each."""

import itertools
import re
from typing import Any

from rdmad._errors import Error, InvalidArgumentError
from rdmad._rearrangement import Rearrangement
from rdmad._shard import Replica
from rdmad.megatron import _names
from rdmad.megatron._bridge import find_bridge
from rdmad.megatron._conversion import Conversion, Peers
from rdmad.megatron._stage import Stage
from rdmad.megatron._target import Target
from rdmad.megatron._weights import EMBEDDING, OUTPUT, Weight

_PADDED = (EMBEDDING, OUTPUT, "output_layer.bias")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class Plan:
    """Creating a Plan checks the model against the target. It keeps no tensor and no module."""

    def __init__(self, stage: Stage, weights: list[Weight], target: Target) -> None:
        converter = _Converter(stage, target)
        self._target = target
        self._trace = Rearrangement(lambda parts: converter.run(weights, parts), _tensors(weights))
        converter.check_complete(set(self._trace.shapes))
        self._stored = _choose_stored(stage, weights, converter.whole)

    def fits(self, weights: list[Weight], target: Target) -> bool:
        return target is self._target and self._trace.fits(_tensors(weights))

    def apply(self, weights: list[Weight]) -> dict[str, Any]:
        return self._trace.apply(
            {
                name: tensor if name in self._stored else Replica(tensor, tensor.shape)
                for name, tensor in _tensors(weights).items()
            }
        )


class _Converter:
    """Chooses each weight's conversion, and checks the results against the checkpoint's outline.

    Attributes:
        whole: Megatron's names of the tensors that tensor parallelism does not cut.
    """

    def __init__(self, stage: Stage, target: Target) -> None:
        self._stage = stage
        self._shapes = target.outline.shapes
        self._architecture = target.config.architectures[0]
        self._bridge = find_bridge(target.config, stage.models)
        self.whole: set[str] = set()

    def run(self, weights: list[Weight], parts: dict[str, Any]) -> dict[str, Any]:
        made: dict[str, Any] = {}
        for weight in weights:
            peers = Peers(self._stage.place("tp" if weight.expert is None else "expt_tp"))
            for name, tensor in self._convert(weight, parts[weight.name], peers).items():
                if name in made:
                    raise InvalidArgumentError(
                        f"Megatron's {made[name].origin!r} and {weight.name!r} would both be the "
                        f"checkpoint's {name!r}; name the one that is not used in leave_out="
                    )
                made[name] = self._fitted(weight, name, tensor)
            if not peers.has_gathered:
                self.whole.add(weight.name)
        return made

    def check_complete(self, made: set[str]) -> None:
        """Checks this rank's own layers and experts. Together the ranks check the whole model."""
        layers, experts = self._stage.layer_numbers(), self._stage.experts()
        is_first = any(model.pre_process for model in self._stage.models)
        is_last = any(model.post_process for model in self._stage.models)
        embedding = self._choose(Weight(EMBEDDING, None, None)).names

        def is_due(name: str) -> bool:
            layer, expert = _LAYER.search(name), _EXPERT.search(name)
            if not layer:
                return is_first if name in embedding else is_last
            return int(layer[1]) in layers and (not expert or int(expert[1]) in experts)

        if missing := [name for name in self._shapes if name not in made and is_due(name)]:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InvalidArgumentError(
                f"the Megatron model has nothing for {missing[0]!r}{more} of the "
                f"{self._architecture} that hf_config describes; give the configuration of the "
                "model that is being trained"
            )

    def _convert(self, weight: Weight, part: Any, peers: Peers) -> dict[str, Any]:
        try:
            return self._choose(weight).run(part, peers)
        except Error:
            raise
        except Exception as error:
            raise InvalidArgumentError(
                f"Megatron's {weight.name!r} cannot be converted for a {self._architecture} "
                f"({type(error).__name__}: {error}); export the weights and push them by name"
            ) from error

    def _choose(self, weight: Weight) -> Conversion:
        bridged = self._bridge.conversions(weight) if self._bridge else ()
        for conversion in itertools.chain(bridged, _names.conversions(weight)):
            if all(name in self._shapes for name in conversion.names):
                return conversion
        raise InvalidArgumentError(
            f"Megatron's {weight.name!r} has no place in the {self._architecture} that hf_config "
            f"describes; {self._advice(weight.name)}"
        )

    def _advice(self, name: str) -> str:
        if re.search(r"\.(to_wrap|adapter|linear_in|linear_out|lora_\w+)\.", name):
            return "adapters are not supported, so export merged weights and push them by name"
        if name.startswith("mtp."):
            return 'to push the model without its MTP layers, give leave_out=["mtp.*"]'
        install = "" if self._bridge else ", try Megatron-Bridge 0.8 or later"
        return f"check hf_config{install}, or name it in leave_out= if servers do not need it"

    def _fitted(self, weight: Weight, name: str, tensor: Any) -> Any:
        shape = self._shapes.get(name)
        if shape and weight.name in _PADDED:
            tensor = tensor[: shape[0]]
        if tuple(tensor.shape) != shape:
            raise InvalidArgumentError(
                f"Megatron's {weight.name!r} gives {name!r} the shape {tuple(tensor.shape)}, and "
                f"the {self._architecture} that hf_config describes has {shape}; give the "
                "configuration of the model that is being trained"
            )
        return tensor


def _tensors(weights: list[Weight]) -> dict[str, Any]:
    return {weight.name: weight.tensor for weight in weights}


def _choose_stored(stage: Stage, weights: list[Weight], whole: set[str]) -> set[str]:
    """Divides the tensors among the data-parallel replicas, largest first. Returns this rank's.

    Replicas have the same tensors, so they all reach the same division without a message.
    """
    stored = set()
    for are_experts, replicas, peers in ((False, "dp_cp", "tp"), (True, "expt_dp", "expt_tp")):
        dealt = [w for w in weights if (w.expert is not None) == are_experts and not w.is_copy]
        if not dealt:
            continue
        replica, is_first_peer = stage.place(replicas), stage.place(peers).rank == 0
        loads = [0] * replica.size
        for weight in sorted(dealt, key=lambda weight: -weight.tensor.numel()):
            lightest = loads.index(min(loads))
            loads[lightest] += weight.tensor.numel()
            if lightest == replica.rank and (is_first_peer or weight.name not in whole):
                stored.add(weight.name)
    return stored
