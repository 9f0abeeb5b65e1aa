"""One network with an input and an output for each member (Havasi et al. 2021).

In training each member gets a different input, and in prediction all get the same input. Called
directly, the trained network acts as its first member.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.methods import Method, Plan, Planner
from hatchrun.methods.base import Loss
from hatchrun.methods.planner import Weights
from hatchrun.models.inspection import evaluating, head_of
from hatchrun.models.reinit import view_of
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError

# Its training length, as a fraction of the task's budget: MIMO learns more slowly than a plain
# network.
LENGTH = 0.5


class Mimo(Method):
    name = "mimo"
    settings = ("input_repetition",)

    def plan(self, planner: Planner) -> Plan:
        if planner.info.weights != Weights.SCRATCH:
            raise HatchrunError(
                "mimo mixes several inputs in the first layer, which would ruin trained weights. "
                "Train from scratch, or use another method."
            )
        model, plain = planner.info.model, planner.single(LENGTH)
        options = {"members": planner.size, "first": "".join(model.layers[:1])}
        method = replace(self, options=self.options | options | {"outputs": model.output_size})
        network = planner.at_cost_of(plain, replace(plain, role=self.name, method=method))
        return Plan([network], samples=planner.size)

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        last, members = head_of(model, head), self.options["members"]
        first: Any = model.get_submodule(self.options["first"])
        if first is last or getattr(first, "groups", 1) > 1:
            raise HatchrunError(
                "mimo needs a model that starts with a Linear layer or an ungrouped convolution, "
                "and ends in another Linear layer. Use deep_ens or hatch_b."
            )
        first.weight = _widened(first.weight, 1, members, members**-0.5)
        last.weight = _widened(last.weight, 0, members)
        if last.bias is not None:
            last.bias = nn.Parameter(last.bias.detach().repeat(members))
        size = "in_features" if isinstance(first, nn.Linear) else "in_channels"
        setattr(first, size, first.weight.shape[1])
        last.out_features *= members
        first.register_forward_pre_hook(self._join)
        last.register_forward_hook(self._separate, prepend=True)
        return model

    def check(self, network: nn.Module, example: Tensor) -> None:
        """Check that only the first layer reads the input, since the members' inputs join there."""
        view, calls = view_of(network), []
        first = view.get_submodule(self.options["first"])
        first.register_forward_hook(lambda _, x, y: calls.append(len(y)))
        first.register_forward_hook(lambda _, x, y: torch.ones_like(y))
        x = example[[0, 0, 0]]
        other = x + torch.rand(x.shape) if x.is_floating_point() else (x == 0).to(x.dtype)
        with evaluating(view):
            if torch.equal(view(x.clone()), view(other)) and calls == [3, 3]:
                return
        raise HatchrunError(
            f"mimo needs all of an input to pass once through {self.options['first']}, with the "
            "batch as its first axis. In this model it does not. Use deep_ens or hatch_b."
        )

    def loss(self, network: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Tensor:
        return loss(network(x), torch.stack(self._for_each_member(y), 1).flatten(0, 1))

    def body(self, network: nn.Module, head: str | None) -> nn.Module:
        view = view_of(network)
        vars(head_of(view, head))["all_members"] = True
        return view

    def member_outputs(self, outputs: Tensor, head: Any, draws: Tensors) -> Tensor:
        return outputs.reshape(-1, self.options["members"], self.options["outputs"]).transpose(0, 1)

    def _for_each_member(self, batch: Tensor) -> list[Tensor]:
        """The batch in a different order for each member.

        It is already shuffled, so rotating it is enough.
        """
        repeated = round(self.options["input_repetition"] * len(batch))
        same, rest = batch[:repeated], batch[repeated:]
        return [torch.cat([same, rest.roll(i, 0)]) for i in range(self.options["members"])]

    def _join(self, first: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        x, members = inputs[0], self.options["members"]
        each = self._for_each_member(x) if first.training else [x] * members
        return torch.cat(each, -1 if isinstance(first, nn.Linear) else 1)

    def _separate(self, last: nn.Module, _: Any, y: Tensor) -> Tensor:
        """Split the last layer's output into a row for each pair of an input and a member."""
        each = y.unflatten(-1, (self.options["members"], -1)).movedim(-2, 1)
        return each.flatten(0, 1) if last.training or hasattr(last, "all_members") else each[:, 0]


def _widened(weight: Tensor, axis: int, copies: int, scale: float = 1.0) -> nn.Parameter:
    """The weight, made `copies` times as large along `axis`.

    Each copy is a shuffle of the existing values, so their distribution is unchanged.
    """
    values = weight.detach().flatten()
    drawn = [values[torch.randperm(len(values))].view(weight.shape) for _ in range(copies)]
    return nn.Parameter(torch.cat(drawn, axis) * scale)
