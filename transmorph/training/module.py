"""The Lightning module."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from transmorph import __version__
from transmorph.errors import InputError, TrainingError
from transmorph.losses import LocalNCC
from transmorph.networks.base import Network
from transmorph.networks.checkpoint.lightning import CHECKPOINT_VERSION
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.custom import unwrap_network, wrap_network
from transmorph.networks.registry import is_registered
from transmorph.ops.kernels import can_use_graphs
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.runtime.graphs import GraphedFunction
from transmorph.runtime.precision import disable_autocast
from transmorph.training.batch import check_first_batch, complete_batch
from transmorph.training.loss import CompositeLoss
from transmorph.training.schedulers import BudgetScheduler, PolynomialDecay
from transmorph.training.validation import average_scores, compute_pair_scores

FINITE_CHECK_INTERVAL = 10  # In batches. A check synchronizes the GPU.
_DEFAULT_OPTIMIZER = partial(torch.optim.Adam, lr=1e-4)


class RegistrationModule(LightningModule):
    """Trains a registration network with any `Trainer`.

    A batch is a dict with `fixed` and `moving`, each (B, C, *S) in [0, 1]. Validation logs `val/loss`,
    `val/correlation` and `val/folded_pct`, with `fixed_labels` and `moving_labels` also `val/dice`, and `val/score`.

    Args:
        network: A result of `create_network` or `load_model`, or any module for which `network(fixed, moving)` is a
            displacement (B, ndim, *S) in voxels.
        loss: A similarity from `tm.losses`, by default `LocalNCC()`. A `CompositeLoss` replaces the next two weights.
        diffusion: The weight of the diffusion regularizer.
        dice: The weight of the label overlap loss.
        optimizer: Creates the optimizer from the network's parameters; by default Adam.
        lr: Passed to `optimizer`. None keeps that one's, which is 1e-4 for the default.
        scheduler: Creates the scheduler from the optimizer; None keeps the learning rate constant. It steps after every
            optimizer step, except for `ReduceLROnPlateau`, which receives `val/loss` after every epoch.
        spacing: The voxel size of the batches in mm, one value per axis. With `orientation`, it makes the checkpoints
            usable as models. A `RegistrationDataModule` provides both.
        orientation: The letter of RASLPI towards which each axis of the batches runs, such as `RAS`.
        compile: Apply `torch.compile` to the network and the losses. The training batches should have one shape.

    Attributes:
        scores: The `step` and the scores of the last validation.
        statistics: A description of the training data, which is stored with the model.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module | None = None,
        *,
        diffusion: float = 1.0,
        dice: float = 0.0,
        optimizer: Callable[..., Optimizer] = _DEFAULT_OPTIMIZER,
        lr: float | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = PolynomialDecay,
        spacing: Sequence[float] | None = None,
        orientation: str | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise InputError(f"network={network!r:.80} is not a torch.nn.Module. Pass a result of tm.create_network.")
        if (spacing is None) != (orientation is None):
            raise InputError(f"Set both spacing and orientation or neither, not {spacing=} and {orientation=}.")
        self.network = unwrap_network(network).train()
        self.objective = loss if isinstance(loss, CompositeLoss) else CompositeLoss(loss or LocalNCC(), diffusion, dice)
        self.create_optimizer, self.lr, self.create_scheduler = optimizer, lr, scheduler
        self.preprocessing = None if spacing is None else NetworkPreprocessor(tuple(spacing), str(orientation).upper())
        self.is_compiled = compile
        if compile:  # The losses are compiled separately, since a label loss has graph breaks.
            for module in (self.network, *self.objective.losses):
                module.compile(dynamic=False)
        self.scores: dict[str, float] = {}
        self.statistics: dict[str, Any] = {}
        self._in_channels = network.in_channels if isinstance(network, Network) else 2
        self._nan_steps: dict[str, Tensor] = {}  # Per loss term, the first step at which it was not finite, or inf.
        self._pair_scores: dict[Any, dict[str, float]] = {}
        self._graphs: dict[Any, Callable[..., tuple[Tensor, dict[str, Tensor], list[Tensor | None]]]] = {}
        self._gradients: list[Tensor | None] | None = None

    def compute_losses(self, batch: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the network and the loss. A subclass may override this.

        Args:
            batch: The tensors of a training or validation batch.

        Returns:
            The displacement, (B, ndim, *S) in voxels, and the scalar terms by name, with their sum as `loss`.
        """
        fixed, moving = (batch.get(f"augmented_{role}", batch[role]) for role in ("fixed", "moving"))
        self._in_channels = 2 * fixed.shape[1]
        network, overlap = wrap_network(self.network, fixed.ndim - 2, self._in_channels), batch.get("overlap")
        prediction = network(fixed, moving, overlap)
        options = {"smoothness": prediction.smoothness} if network.conditioned else {}
        inverse = network(moving, fixed, overlap, **options).displacement if self.objective.needs_inverse else None
        reference_features = []
        if self.objective.needs_features:
            if not prediction.features:
                raise InputError("loss.features is only for network=pyramid. Use that network, or omit it.")
            with torch.no_grad():
                reference_features = network.get_submodule("encoder")(batch["fixed"])
        return prediction.displacement, self.objective(batch, prediction, inverse, reference_features)

    def compute_progress(self) -> float:
        """Return the spent fraction of the trainer's first limit: `max_steps`, `max_epochs` or `max_time`."""
        trainer, fractions = self.trainer, [0.0]
        # The midpoint of the next step, so that the learning rate is 0 in neither the first step nor the last.
        if trainer.max_steps > 0:
            fractions.append((trainer.global_step + 0.5) / trainer.max_steps)
        if batch_count := max(trainer.max_epochs or 0, 0) and trainer.max_epochs * trainer.num_training_batches:  # type: ignore[operator]
            fractions.append((trainer.fit_loop.total_batch_idx + 1.5) / batch_count)
        for timer in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
                elapsed = timer.time_elapsed()
                fractions.append(trainer.strategy.broadcast(elapsed / (elapsed + remaining) if remaining > 0 else 1.0))
        return min(max(fractions), 1.0)

    def setup(self, stage: str) -> None:
        self.preprocessing = self.preprocessing or getattr(self.trainer.datamodule, "preprocessing", None)  # type: ignore[attr-defined]
        if self.preprocessing and isinstance(self.network, Network):
            self.network.set_spacing(self.preprocessing.spacing)

    def configure_optimizers(self) -> Any:
        optimizer = self.create_optimizer(self.network.parameters(), **({} if self.lr is None else {"lr": self.lr}))
        if self.create_scheduler is None:
            return optimizer
        scheduler = self.create_scheduler(optimizer)
        interval = "epoch" if isinstance(scheduler, ReduceLROnPlateau) else "step"
        options = {"scheduler": scheduler, "interval": interval, "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": options}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if not (gradient_clip_val and self.trainer.precision == "bf16-mixed"):
            return super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        # Lightning's mixed precision rejects a fused optimizer because of the loss scale, which only float16 has.
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val, algorithm)

    def on_train_start(self) -> None:
        self._nan_steps = {}
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, BudgetScheduler):
                config.scheduler.compute_progress = self.compute_progress
                config.scheduler.reset_lr()

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        batch, step = complete_batch(batch), self.global_step + 1
        if not self._nan_steps:
            check_first_batch(batch, self.objective.terms)
        if graph := self._get_graph(batch):
            displacement, terms, self._gradients = graph(*batch.values())
        else:
            (displacement, terms), self._gradients = self.compute_losses(batch), None
        for name, value in {"displacement": displacement.sum(), **terms}.items():
            nan_step = torch.where(value.detach().isfinite(), torch.inf, step)
            self._nan_steps[name] = nan_step.minimum(self._nan_steps.get(name, nan_step))
        if (self.trainer.fit_loop.total_batch_idx + 1) % FINITE_CHECK_INTERVAL == 0:
            self.require_finite_values()
        # Log tensors: Lightning would synchronize the GPU to copy Python scalars to it.
        scalars = {"train/rate": self.trainer.optimizers[0].param_groups[0]["lr"], "step": step}
        scores = {name: displacement.new_full((), value) for name, value in scalars.items()}
        self.log_dict(scores | {f"train/{name}": value for name, value in terms.items()}, batch_size=1)
        return {"loss": terms["loss"], "displacement": displacement.detach()}

    def _get_graph(self, batch: dict[str, Tensor]) -> Callable[..., Any] | None:
        """Return the CUDA graph of a step, unless the batch or the trainable weights differ from the first step's."""
        trainer = self.trainer
        # DDP's hooks, the float16 loss scale and the RNG state of gradient checkpointing all need the host.
        is_simple_step = trainer.world_size == trainer.accumulate_grad_batches == 1 and not self.is_compiled
        if not is_simple_step or trainer.precision not in ("32-true", "bf16-mixed"):
            return None
        layout = tuple((name, tensor.shape, tensor.dtype) for name, tensor in batch.items())
        if not self._graphs and not self._nan_steps and can_use_graphs(self.device, self):  # Only in the first step.
            network = self.network
            if isinstance(network, Network) and is_registered(network) and network.arguments.get("checkpointing"):
                return None
            function = GraphedFunction(partial(self._compute_gradients, list(batch)), self.device)
            self._graphs[layout, self._get_trainable_flags()] = function
        return self._graphs.get((layout, self._get_trainable_flags())) if self._graphs else None

    def _get_trainable_flags(self) -> tuple[bool, ...]:
        return tuple(weight.requires_grad for weight in self.network.parameters())

    def _compute_gradients(
        self, names: Iterable[str], *tensors: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], list[Tensor | None]]:
        """Run the forward and the backward pass on the batch with these names and tensors, as one CUDA graph."""
        self.network.zero_grad()
        displacement, terms = self.compute_losses(dict(zip(names, tensors, strict=True)))
        with disable_autocast(displacement):
            terms["loss"].backward()
        gradients = [weight.grad for weight in self.network.parameters()]
        return displacement.detach(), {name: value.detach() for name, value in terms.items()}, gradients

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._gradients is None:
            return super().backward(loss, *args, **kwargs)
        # The graph has computed the gradients, but Lightning has called `zero_grad` since.
        for weight, gradient in zip(self.network.parameters(), self._gradients, strict=True):
            weight.grad = gradient

    def on_train_end(self) -> None:
        self._graphs, self._gradients = {}, None  # Releases the graph's memory pool.
        self.require_finite_values()

    def require_finite_values(self) -> None:
        """Raise `TrainingError` if the displacement, a loss term or a weight has been NaN or infinite."""
        nan_steps = {name: float(step) for name, step in self._nan_steps.items()}
        if nan_steps and nan_steps[name := min(nan_steps, key=nan_steps.__getitem__)] < torch.inf:
            raise _create_nan_error(int(nan_steps[name]), name)
        if not torch.cat([weight.detach().flatten() for weight in self.network.parameters()]).isfinite().all():
            raise _create_nan_error(self.global_step)

    def on_validation_start(self) -> None:
        self._pair_scores = {}
        self.require_finite_values()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        batch = complete_batch(batch)
        # Validation images differ in shape, and every shape would trigger a recompilation.
        with torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext():
            displacement, terms = self.compute_losses(batch)
        if not displacement.isfinite().all():
            raise _create_nan_error(self.global_step)
        losses = {name: float(value) for name, value in terms.items()}
        for index in range(len(displacement)):
            pair = {name: tensor[index : index + 1] for name, tensor in batch.items() if tensor.ndim}
            key = (int(pair["index"]),) if "index" in pair else (self.global_rank, batch_idx, index)
            scores = compute_pair_scores(pair, displacement[index : index + 1], self.preprocessing)
            self._pair_scores[dataloader_idx, *key] = losses | scores
        return displacement

    def on_validation_epoch_end(self) -> None:
        # A pair that two ranks have scored counts once, which a mean over the ranks would not ensure.
        scores_per_rank = [self._pair_scores] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(scores_per_rank, self._pair_scores)
        pair_scores = dict(item for rank_scores in scores_per_rank for item in rank_scores.items())
        self.scores = {"step": self.global_step, **average_scores([pair_scores[key] for key in sorted(pair_scores)])}
        self.log_dict({name: float(value) for name, value in self.scores.items()}, sync_dist=True, reduce_fx="max")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.require_finite_values()
        checkpoint |= {"format_version": CHECKPOINT_VERSION, "transmorph_version": __version__}
        checkpoint["scores"] = self.scores if self.scores.get("step") == self.global_step else {}
        if self.preprocessing:
            checkpoint["model_metadata"] = self.create_model(checkpoint["scores"]).metadata

    def create_model(self, scores: dict[str, float]) -> TrainedModel:
        """Combine the network with its preprocessing.

        Args:
            scores: The validation scores of the network's present weights.

        Returns:
            The model, which shares the network.
        """
        assert self.preprocessing is not None
        network = wrap_network(self.network, self.preprocessing.ndim, self._in_channels)
        training = {"steps": self.global_step, "kept": scores, "transmorph_version": __version__}
        return TrainedModel(network, self.preprocessing, self.statistics | training)


def _create_nan_error(step: int, term_name: str = "displacement") -> TrainingError:
    cause = f"'{term_name}' is not finite although the network's output is. Check that loss and its weight"
    if term_name == "displacement":
        cause = "the network diverged. Lower optimizer.lr, or set trainer.gradient_clip_val=1"
    return TrainingError(f"Training stopped on NaN at step {step}: {cause}.")
