"""The training loss."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.losses import Diffusion
from transmorph.losses.dice import LabelOverlap
from transmorph.networks.base import Prediction
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.warp import warp
from transmorph.runtime.device import copy_to_device
from transmorph.training.data.dataset import PairSample
from transmorph.training.loss_terms import LossTerm

_EARLIER_PASS_WEIGHT = 0.5
_PER_PASS_INPUT_TYPES = ("images", "field", "displacement")
_TRAINING_INPUT_TYPES = ("labels", "one-hot", "landmarks", "features")


class CompositeLoss(nn.Module):
    """A weighted sum of loss terms. The earlier passes of a multi-pass network are included, at their resolutions.

    The constructor creates the default terms; `from_terms` accepts any.

    Args:
        similarity: The image similarity loss, with weight 1.
        diffusion_weight: The weight of the diffusion regularizer.
        dice_weight: The weight of the label overlap loss; 0 omits it.
    """

    def __init__(self, similarity: nn.Module, diffusion_weight: float, dice_weight: float) -> None:
        super().__init__()
        terms = [
            LossTerm("similarity", similarity, 1.0, "images", "both"),
            LossTerm("diffusion", Diffusion(), diffusion_weight, "field"),
            LossTerm("dice_loss", LabelOverlap(), dice_weight, "labels"),
        ]
        self._set_terms(terms if dice_weight else terms[:2])

    @classmethod
    def from_terms(cls, terms: Sequence[LossTerm]) -> "CompositeLoss":
        """Create the loss from arbitrary terms.

        Args:
            terms: The terms, in the order of summation.

        Returns:
            The loss.
        """
        objective = cls(nn.Identity(), 0, 0)
        objective._set_terms(terms)
        return objective

    def _set_terms(self, terms: Sequence[LossTerm]) -> None:
        self.terms = list(terms)
        # Registered as submodules, so that their tensors move to the device. Only the network is trained.
        self.losses = nn.ModuleList(term.loss for term in terms if isinstance(term.loss, nn.Module))
        self.losses.requires_grad_(False)

    @property
    def needs_inverse(self) -> bool:
        """Whether a term needs the displacement of the swapped pair."""
        return any(term.input_type == "inverse" for term in self.terms)

    @property
    def needs_features(self) -> bool:
        """Whether a term needs the encoder's output for the unaugmented fixed image."""
        return self.training and any(term.input_type == "features" for term in self.terms)

    @property
    def capturable(self) -> bool:
        """Whether the terms are modules, and need no list of labels on the host; see `runtime.graphs`."""
        return all(
            isinstance(term.loss, nn.Module) and term.input_type != "one-hot" and isinstance(term.mask, str)
            for term in self.terms
        )

    def forward(
        self,
        sample: PairSample,
        prediction: Prediction,
        inverse: Tensor | None = None,
        reference_features: Sequence[Tensor] = (),
    ) -> dict[str, Tensor]:
        """Evaluate the terms. In evaluation mode, those that compare labels, landmarks or features are omitted.

        Args:
            sample: A batch.
            prediction: The network's output for it.
            inverse: The displacement of the swapped pair, (B, ndim, *S) in voxels, if `needs_inverse`.
            reference_features: The encoder's output for the unaugmented fixed image, if `needs_features`.

        Returns:
            The unweighted terms of the last pass by name, and under `loss` the weighted sum over all passes.
        """
        evaluator = _BatchEvaluator(sample, prediction.features, reference_features)

        def get_weight(term: LossTerm) -> Tensor | float:
            smoothness = prediction.smoothness if term.input_type == "field" else None
            return term.weight if smoothness is None else term.weight * smoothness

        earlier_loss: Tensor | float = 0.0
        for displacement in prediction.earlier:
            earlier_terms = (term for term in self.terms if term.input_type in _PER_PASS_INPUT_TYPES)
            earlier_loss = earlier_loss + sum(
                get_weight(term) * evaluator.evaluate(term, displacement, displacement) for term in earlier_terms
            )
        displacement = prediction.displacement
        field = displacement if prediction.regularised is None else prediction.regularised
        terms = [term for term in self.terms if self.training or term.input_type not in _TRAINING_INPUT_TYPES]
        values = {term.name: evaluator.evaluate(term, displacement, field, inverse) for term in terms}
        final_loss = sum(get_weight(term) * values[term.name] for term in terms)
        loss = final_loss + _EARLIER_PASS_WEIGHT * earlier_loss + sum(prediction.penalties.values())
        return {**values, **prediction.penalties, "loss": loss}  # type: ignore[dict-item]


class _BatchEvaluator:
    """Evaluates loss terms on one batch, and caches its resized images."""

    def __init__(self, sample: PairSample, features: Sequence[Tensor], reference_features: Sequence[Tensor]) -> None:
        self.sample, self.features, self.reference_features = sample, features, reference_features
        self.get_resized = cache(lambda name, shape: resize_antialiased(sample[name], shape))

    def evaluate(self, term: LossTerm, displacement: Tensor, field: Tensor, inverse: Tensor | None = None) -> Tensor:
        sample, shape = self.sample, displacement.shape[2:]
        arguments: tuple[Tensor | Sequence[Tensor] | None, ...]
        match term.input_type:
            case "images":
                arguments = self.get_resized("fixed", shape), warp(self.get_resized("moving", shape), displacement)
            case "field":
                arguments, shape = (field,), field.shape[2:]
            case "displacement":
                arguments = (displacement,)
            case "inverse":
                arguments = displacement, inverse
            case "features":
                arguments = self.features, self.reference_features
            case "labels":
                arguments = sample["fixed_labels"], sample["moving_labels"], displacement
            case "landmarks":
                arguments = displacement, sample["fixed_points"], sample["moving_points"]
        mask = self._get_mask(term, shape)
        masks = () if mask is None else (mask,)
        is_one_hot = term.input_type == "one-hot"
        value = self._evaluate_one_hot(term, displacement, masks) if is_one_hot else term.loss(*arguments, *masks)
        if not isinstance(value, Tensor) or value.ndim:
            raise InputError(f"The loss '{term.name}' must return a scalar (0-D) tensor. Take its mean.")
        needs_gradient = term.input_type in _PER_PASS_INPUT_TYPES and displacement.requires_grad
        # A loss may return a constant 0 for a pair that has nothing to compare.
        if needs_gradient and not value.requires_grad and value != 0:
            raise InputError(
                f"The loss '{term.name}' has no gradient, so the network cannot learn from it. "
                "Compute it in PyTorch throughout, without detach(), item() or NumPy."
            )
        return value

    def _evaluate_one_hot(self, term: LossTerm, displacement: Tensor, masks: tuple[Tensor, ...]) -> Tensor:
        """Evaluate pair by pair, so that the classes of a pair do not depend on the rest of its batch."""
        values = []
        for index in range(len(displacement)):
            fixed, moving = (self.sample[f"{role}_labels"][index : index + 1] for role in ("fixed", "moving"))
            label_ids = torch.cat((fixed, moving)).unique().view(1, -1, *[1] * (displacement.ndim - 2))
            warped = warp((moving == label_ids).float(), displacement[index : index + 1])
            values.append(term.loss((fixed == label_ids).float(), warped, *(mask[index : index + 1] for mask in masks)))
        return torch.stack(values).mean(0)

    def _get_mask(self, term: LossTerm, shape: torch.Size) -> Tensor | None:
        if term.mask == "none":
            return None
        labels = self.sample.get("fixed_labels")  # Validation images may have no labels.
        if not term.masks_by_labels or labels is None:
            return self.get_resized("fixed_weight" if term.mask == "fixed" else "loss_mask", shape)
        if term.mask == "labels":
            label_mask = labels != 0
        else:
            label_mask = torch.isin(labels, copy_to_device(term.mask, labels.device, labels.dtype))
        return resize_antialiased(label_mask * self.sample["loss_mask"], shape)
