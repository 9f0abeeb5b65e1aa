"""A Gaussian over a trained network's last layer (Daxberger et al. 2021).

The Gaussian's precision is the Kronecker-factored curvature of the loss, with the bias treated as
the weight of a constant feature. This gives a Gaussian over each input's logits, and the members
are draws from that.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hatchrun.methods import Method, NetworkSpec, Plan, Planner
from hatchrun.models.inspection import evaluating, head_of, without_head
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

MAX_FEATURES = 8192  # a limit, since the features' covariance matrix is decomposed and saved
PRIOR_STEPS = 100
# The prior precisions that are tried on held-out data, and the draws that score each.
PRIORS, TUNING_SAMPLES = torch.logspace(-2, 6, 17), 64


class Laplace(Method):
    name = "laplace"
    settings = ("prior_precision",)

    def plan(self, planner: Planner) -> Plan:
        if not planner.info.classifies:
            raise HatchrunError(
                "laplace needs a classifier. For a regression, use deep_ens or swag."
            )
        network = planner.derived(planner.given or planner.single(), self.name, self, passes=1)
        return Plan([network], existed=bool(planner.given), samples=planner.samples)

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        last = head_of(model, head)
        classes, features = _weights(last).shape
        if max(classes, last.in_features) > MAX_FEATURES:
            raise HatchrunError(
                f"laplace takes a last layer with at most {MAX_FEATURES:,} inputs and outputs, and "
                f"this one has {last.in_features:,} and {classes:,}. Use swag or mc_dropout."
            )
        last.register_buffer("feature_axes", last.weight.new_zeros(features, features))
        last.register_buffer("class_axes", last.weight.new_zeros(classes, classes))
        # The eigenvalues, for each pair of a feature axis and a class axis.
        last.register_buffer("curvature", last.weight.new_zeros(features, classes))
        last.register_buffer("prior", last.weight.new_ones(()))  # the prior's precision
        return model

    def collect(
        self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], progress: float
    ) -> None:
        last = _last(network)
        moments, by_logits, count = last.feature_axes.double(), last.class_axes.double(), 0
        for inputs, _ in _head_inputs(network, batches):
            probs, features = last(inputs).double().softmax(1), _features(last, inputs)
            moments += features.T @ features
            by_logits += probs.sum(0).diag() - probs.T @ probs
            count += len(inputs)
        by_feature, feature_axes = torch.linalg.eigh(moments / count)
        by_class, class_axes = torch.linalg.eigh(by_logits)
        curvature = torch.outer(by_feature.clamp(min=0), by_class.clamp(min=0))
        last.feature_axes.copy_(feature_axes)
        last.class_axes.copy_(class_axes)
        last.curvature.copy_(curvature)
        last.prior.fill_(self.options["prior_precision"] or _likeliest_prior(curvature, last))

    def tune(self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Choose the prior precision with the best likelihood on the held-out data.

        The precision that maximises the marginal likelihood makes an accurate network
        underconfident.
        """
        if self.options["prior_precision"]:
            return
        last, priors = _last(network), PRIORS.tolist()
        draws = {"noise": _noise(TUNING_SAMPLES, last, 0).to(last.weight)}
        fits = last.weight.new_zeros(len(priors))
        for inputs, y in _head_inputs(network, batches):
            for index, prior in enumerate(priors):
                last.prior.fill_(prior)
                pooled = self.member_outputs(inputs, last, draws).log_softmax(2).logsumexp(0)
                fits[index] += (
                    (pooled * y).sum() if y.ndim > 1 else pooled.gather(1, y[:, None]).sum()
                )
        last.prior.fill_(prior := priors[int(fits.argmax())])
        note = " That is the highest tried, so it predicts as its network does alone." * (
            prior == priors[-1]
        )
        log.info(f"laplace: a prior precision of {prior:.3g} is best on the held-out data.{note}")

    def body(self, network: nn.Module, head: str | None) -> nn.Module:
        return without_head(network, head)

    def draw(self, spec: NetworkSpec, samples: int, head: Any) -> Tensors:
        """The same noise serves every input, so that no output depends on the rest of its batch."""
        return {"noise": _noise(samples, head, spec.stream("noise"))}

    def member_outputs(self, outputs: Tensor, head: Any, draws: Tensors) -> Tensor:
        outputs = outputs.reshape(-1, head.in_features)
        if not draws:
            return head(outputs)[None]
        along_axes = _features(head, outputs) @ head.feature_axes
        variances = along_axes.square() @ (1 / (head.curvature + head.prior))
        return head(outputs) + (variances.sqrt() * draws["noise"][:, None]) @ head.class_axes.T

    def sampling_cost(self, samples: int, head: Any, forward: int) -> int:
        variances = head.feature_axes.numel() + head.curvature.numel()
        return variances + samples * head.class_axes.numel()


def _likeliest_prior(curvature: Tensor, head: nn.Linear) -> float:
    """The precision with the highest marginal likelihood, by MacKay's iteration."""
    prior, size = curvature.new_ones(()), _weights(head).double().square().sum().clamp(min=1e-12)
    for _ in range(PRIOR_STEPS):
        prior = ((curvature / (curvature + prior)).sum() / size).clamp(min=1e-6)
    return float(prior)


def _noise(samples: int, head: nn.Linear, seed: int) -> Tensor:
    """Gaussian noise in antithetic pairs (z and -z), which lowers the variance of the mean."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn((samples + 1) // 2, head.out_features, generator=generator)
    return torch.stack([noise, -noise], 1).flatten(0, 1)[:samples]


def _last(network: nn.Module) -> Any:
    return next(layer for layer in network.modules() if hasattr(layer, "feature_axes"))


def _head_inputs(
    network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]
) -> Iterator[tuple[Tensor, Tensor]]:
    name = next(name for name, layer in network.named_modules() if layer is _last(network))
    with evaluating(body := without_head(network, name)):
        yield from ((body(x).reshape(len(x), -1), y) for x, y in batches)


def _weights(head: nn.Linear) -> Tensor:
    return head.weight if head.bias is None else torch.cat([head.weight, head.bias[:, None]], 1)


def _features(head: nn.Linear, inputs: Tensor) -> Tensor:
    return pad(inputs.reshape(-1, head.in_features), (0, int(head.bias is not None)), value=1.0)
