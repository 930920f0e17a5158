"""The Adam optimizer for a vector field."""

import numpy as np
import torch
from torch import Tensor

from transmorph.ops import cuda
from transmorph.ops.cpu import field_kernels
from transmorph.ops.kernels import can_use_kernels, can_use_triton
from transmorph.ops.sample import apply_matrix
from transmorph.runtime.device import copy_to_device


class FieldAdam:
    """Adam with one second moment per voxel, so that each step has bounded length and keeps its direction.

    Args:
        gradient_matrix: (3, 3); maps a gradient to the frame in which lengths are measured.
        step_matrix: (3, 3); maps a unit step from that frame to the units of the field.
        betas: the decay rates of the first and second moments.
        reference_gradient: (1, 3, I, J, K). Its RMS length is Adam's epsilon: smaller gradients give proportionally
            smaller steps.
    """

    def __init__(
        self,
        gradient_matrix: np.ndarray,
        step_matrix: np.ndarray,
        betas: tuple[float, float],
        reference_gradient: Tensor,
    ) -> None:
        self.gradient_matrix, self.step_matrix, self.betas, self.step_count = gradient_matrix, step_matrix, betas, 0
        self.first_moment = reference_gradient.new_zeros(reference_gradient.shape)
        self.second_moment = torch.zeros_like(self.first_moment[:, :1])
        subsampled = apply_matrix(gradient_matrix, reference_gradient[..., ::2, ::2])
        self.eps = subsampled.square().sum(1).mean().sqrt() + 1e-30
        self._device_step_count = torch.zeros_like(self.eps)

    def compute_step(self, gradient: Tensor, lr: float = 1.0) -> Tensor:
        """Update the moments and compute the descent step.

        Args:
            gradient: (1, 3, I, J, K). It may be overwritten with the result.
            lr: the learning rate.

        Returns:
            The step (1, 3, I, J, K).
        """
        if can_use_triton(gradient):
            step, state = gradient.contiguous(), (self.first_moment, self.second_moment, self._device_step_count)
            matrices = copy_to_device(np.stack((self.gradient_matrix, self.step_matrix)), step.device, step.dtype)
            cuda.adam.apply_adam_step(step, *state, matrices, self.eps, lr, *self.betas)
            return step
        self.step_count += 1
        beta1, beta2 = self.betas
        step_matrix = -lr * self.step_matrix / (1 - beta1**self.step_count)
        bias_correction = 1 / (1 - beta2**self.step_count)
        if can_use_kernels(gradient):
            settings = [*self.gradient_matrix.flat, *step_matrix.flat, beta1, beta2, bias_correction, self.eps]
            return field_kernels.compute_adam_step(gradient, self.first_moment, self.second_moment, settings)
        gradient = apply_matrix(self.gradient_matrix, gradient)
        self.first_moment.lerp_(gradient, 1 - beta1)
        self.second_moment.lerp_(gradient.square().sum(1, keepdim=True), 1 - beta2)
        return apply_matrix(step_matrix, self.first_moment / ((bias_correction * self.second_moment).sqrt() + self.eps))
