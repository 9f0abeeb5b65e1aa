"""Where the library's networks start from: fresh weights, a model's own, or trained ones."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from hatchrun.data.batches import BatchSource
from hatchrun.methods.planner import Weights
from hatchrun.models.adapter import Adapter, adapter_of
from hatchrun.models.initialisation import initialised_by_model, looks_trained, redraw
from hatchrun.models.inspection import head_of, inspect_model
from hatchrun.models.reinit import clone, reinitialise, seeded
from hatchrun.tasks.tensors import user_model
from hatchrun.utils.checksummed import tensors_digest

log = logging.getLogger(__name__)

TRAINED_SKILL = 0.25  # a model that removes this share of a guess's error may be trained
LUCKY_DRAWS = 50  # it is, if none of this many untrained copies comes close


@dataclass(frozen=True)
class StartingWeights:
    model: nn.Module  # with the weights as they were given
    example: Tensor
    kind: Weights  # as `TaskInfo.weights`
    initialised: list[str]  # the parameters that do not have PyTorch's default initialisation
    builder: Callable[[], nn.Module] | None = None

    @classmethod
    def of(
        cls, given: Any, template: nn.Module, train: BatchSource, classifies: bool, trained: bool
    ) -> Self:
        """`given` is the caller's model or function, and `trained` says that it came to `hatch`."""
        example = next(train.batches(torch.arange(1), 1))[0].contiguous()
        skill = user_model.skill_on(train, classifies)
        if trained:
            if skill(template) < 0:
                log.warning(
                    "The model does worse on train_data than a guess. If it was trained for this "
                    "task, check the order of the classes and the scaling of the inputs."
                )
            return cls(template, example, Weights.CHECKPOINT, [])
        start = cls(clone(template), example, Weights.SCRATCH, initialised_by_model(template))
        pretrained = looks_trained(template, start.initialised)
        if start.initialised and start._knows_the_data(skill, pretrained):
            log.warning(
                "The model is already trained for this data, so its weights are kept, as by "
                "hatchrun.hatch. To train from scratch, pass a new model."
            )
            return replace(start, model=template, kind=Weights.CHECKPOINT)
        if pretrained:
            log.warning("The model is pretrained, so its weights are kept and fine-tuned.")
            return replace(start, kind=Weights.PRETRAINED)
        if isinstance(given, nn.Module):
            return start
        built = replace(start, builder=given, initialised=[])
        draws = {tensors_digest(built.build(seed).state_dict()) for seed in (0, 1)}
        return built if len(draws) > 1 else start  # the function may always return one model

    def _knows_the_data(self, skill: Callable[[nn.Module], float], pretrained: bool) -> bool:
        score = skill(self.model)
        if pretrained and not self._untrained_last_layer():
            return score > TRAINED_SKILL / 5  # luck is ruled out already
        return (
            score > TRAINED_SKILL
            and not pretrained
            and all(
                skill(self.build(seed)) < score - TRAINED_SKILL / 2 for seed in range(LUCKY_DRAWS)
            )
        )

    def _untrained_last_layer(self) -> str | None:
        last = inspect_model(self.model, self.example).layers[-1:]
        return last[0] if last and f"{last[0]}.weight".lstrip(".") not in self.initialised else None

    def first(self, standardised_head: str | None) -> nn.Module:
        """The weights that stand for the model. They follow from it alone, unless they are its own.

        `standardised_head` is the last layer, if it will be trained on standardised targets.
        """
        if standardised_head is not None:
            bias = head_of(self.model, standardised_head).bias
            if bias is not None and bias.abs().max() > 3:  # it was set to the targets' mean
                nn.init.zeros_(bias)
        as_given = self.initialised and self.kind == Weights.SCRATCH
        return clone(self.model) if as_given else self.build(0)

    def build(self, seed: int) -> nn.Module:
        """A new network. Of a pretrained model, only a last layer that is untrained is redrawn."""
        if self.builder:
            model = user_model.prepared(self.builder, seed).to(next(self.model.parameters()).dtype)
            (adapter_of(self.model) or Adapter()).install(model)
            with seeded(seed):
                user_model.shape_lazy_layers(model, self.example)
            return model
        if self.kind == Weights.SCRATCH:
            return redraw(self.model, seed, self.initialised)
        model = clone(self.model)
        if self.kind == Weights.PRETRAINED and (last := self._untrained_last_layer()):
            layer = model.get_submodule(last)
            layer.load_state_dict(reinitialise(layer, seed, strict=False).state_dict())
        return model
