"""The registry of optimizers for the parametric stages. Each maps a `CostFunction` to its minimizer x."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

_TOLERANCE_VOXELS = 0.005
_FINITE_DIFFERENCE_VOXELS = 0.1  # The half width: far above float32 noise, and within one interpolation cell.
_MAX_GAUSS_NEWTON_STEP_VOXELS = 3  # The linearization is invalid beyond it.
_MAX_DERIVATIVE_FREE_PARAMETERS = 30  # Derivative-free optimizers stall beyond it.
_MAX_LEAST_SQUARES_PARAMETERS = 64  # Bounds the size of the dense Jacobian.


class CostFunction(Protocol):
    """The objective as a function of x (P,), which starts at 0. A step of norm 1 moves points by about one voxel.

    Attributes:
        parameter_count: P.
        iterations: the budget of a quasi-Newton method. Slower optimizers use a multiple of it.
        search_radius: the range of a global search along each parameter; 0 if the initial point is near the optimum.
    """

    parameter_count: int
    iterations: int
    search_radius: float

    def compute_value(self, x: np.ndarray) -> float:
        """Return the cost at `x`."""

    def compute_value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the cost and its gradient (P,) at `x`."""

    def compute_residuals(self, x: np.ndarray) -> np.ndarray:
        """Return the residual vector of a least-squares cost at `x`."""


def _run_scipy(function_name: str, *arguments: Any, **options: Any) -> np.ndarray:
    """Return the minimizer from a function of `scipy.optimize`, which is slow to import."""
    from scipy import optimize

    return getattr(optimize, function_name)(*arguments, **options)["x"]


def _minimize_gradient_descent(cost: CostFunction) -> np.ndarray:
    """Take normalized gradient steps, and halve the step size when the direction reverses."""
    x, previous_gradient = np.zeros((2, cost.parameter_count))
    best_value, best_x, step_size = math.inf, x, 0.5
    for _ in range(4 * cost.iterations):
        value, gradient = cost.compute_value_and_gradient(x)
        if value < best_value:
            best_value, best_x = value, x
        step_size = step_size / 2 if gradient @ previous_gradient < 0 else min(1.2 * step_size, 1)
        if step_size < _TOLERANCE_VOXELS / 5:
            break
        x, previous_gradient = x - step_size * gradient / (np.linalg.norm(gradient) + 1e-30), gradient
    return best_x


def _minimize_adam(cost: CostFunction) -> np.ndarray:
    x, first_moment, second_moment = np.zeros((3, cost.parameter_count))
    best_value, best_x, iterations = math.inf, x, 2 * cost.iterations
    for iteration in range(iterations):
        value, gradient = cost.compute_value_and_gradient(x)
        if value < best_value:
            best_value, best_x = value, x
        first_moment, second_moment = 0.7 * first_moment + 0.3 * gradient, 0.95 * second_moment + 0.05 * gradient**2
        rms = np.sqrt(second_moment / (1 - 0.95 ** (iteration + 1)))
        lr = 0.7 * (1 - iteration / iterations) ** 2 / math.sqrt(cost.parameter_count)
        # The relative epsilon keeps a parameter with a negligible gradient from drifting at the full learning rate.
        x = x - lr * first_moment / (1 - 0.7 ** (iteration + 1)) / (rms + 0.1 * rms.mean() + 1e-30)
    return best_x


def _minimize_with_line_search(method: str, cost: CostFunction, **options: float) -> np.ndarray:
    history = [np.zeros(cost.parameter_count)] * 3

    def stop_if_converged(x: np.ndarray) -> None:
        history.append(x.copy())
        if np.linalg.norm(x - history.pop(0)) < _TOLERANCE_VOXELS:
            raise StopIteration

    function, options = cost.compute_value_and_gradient, {"maxiter": cost.iterations, "gtol": 0} | options
    return _run_scipy(
        "minimize", function, history[0], jac=True, method=method, callback=stop_if_converged, options=options
    )


def _estimate_jacobian(cost: CostFunction, x: np.ndarray) -> np.ndarray:
    offsets = _FINITE_DIFFERENCE_VOXELS * np.eye(cost.parameter_count)
    differences = [cost.compute_residuals(x + offset) - cost.compute_residuals(x - offset) for offset in offsets]
    return np.array(differences).T / (2 * _FINITE_DIFFERENCE_VOXELS)


def _minimize_gauss_newton(cost: CostFunction) -> np.ndarray:
    """Take undamped steps, each halved until it decreases the sum of squares."""
    x = np.zeros(cost.parameter_count)
    residuals = cost.compute_residuals(x)
    for _ in range(cost.iterations):
        jacobian = _estimate_jacobian(cost, x)
        step = -np.linalg.lstsq(jacobian.T @ jacobian, jacobian.T @ residuals, rcond=1e-6)[0]
        step /= max(np.linalg.norm(step) / _MAX_GAUSS_NEWTON_STEP_VOXELS, 1)
        while (step_length := np.linalg.norm(step)) > _TOLERANCE_VOXELS:
            if np.linalg.norm(trial_residuals := cost.compute_residuals(x + step)) < np.linalg.norm(residuals):
                x, residuals = x + step, trial_residuals
                break
            step /= 2
        if step_length <= _TOLERANCE_VOXELS:
            break
    return x


def _minimize_levenberg_marquardt(cost: CostFunction) -> np.ndarray:
    # Moré's trust-region formulation, as in MINPACK. MINPACK itself would start with a region of 100 voxels.
    x, jacobian = np.zeros(cost.parameter_count), partial(_estimate_jacobian, cost)
    return _run_scipy(
        "least_squares", cost.compute_residuals, x, jacobian, ftol=1e-4, gtol=None, max_nfev=cost.iterations
    )


def _minimize_powell(cost: CostFunction) -> np.ndarray:
    count = cost.parameter_count
    options = {"xtol": 1e-2, "ftol": 1e-4, "maxfev": 4 * cost.iterations * count, "direc": 0.3 * np.eye(count)}
    return _run_scipy("minimize", cost.compute_value, np.zeros(count), method="Powell", options=options)


def _minimize_nelder_mead(cost: CostFunction, initial_x: np.ndarray | float = 0) -> np.ndarray:
    count = cost.parameter_count
    simplex = np.eye(count + 1, count, -1) + initial_x
    termination = {"xatol": 2 * _TOLERANCE_VOXELS, "fatol": math.inf, "maxfev": cost.iterations * count**2}
    options = termination | {"adaptive": True, "initial_simplex": simplex}
    return _run_scipy("minimize", cost.compute_value, simplex[0], method="Nelder-Mead", options=options)


def _minimize_globally(function_name: str, cost: CostFunction, **options: Any) -> np.ndarray:
    """Locate the basin of the optimum with a seeded global search, and converge within it with Nelder-Mead."""
    x = np.zeros(cost.parameter_count)
    if cost.search_radius:
        bounds = [(-cost.search_radius, cost.search_radius)] * cost.parameter_count
        x = _run_scipy(function_name, cost.compute_value, bounds, x0=x, rng=0, **options)
    return _minimize_nelder_mead(cost, x)


class OptimizerSpec(NamedTuple):
    """A registered optimizer.

    Attributes:
        summary: its one-line description in the help text.
        minimize: runs it.
        requirement: what it evaluates of the cost function.
    """

    summary: str
    minimize: Callable[[CostFunction], np.ndarray]
    requirement: Literal["values", "a gradient", "residuals"] = "a gradient"

    @property
    def max_parameters(self) -> float:
        """The largest number of parameters that it supports."""
        limits = {"values": _MAX_DERIVATIVE_FREE_PARAMETERS, "residuals": _MAX_LEAST_SQUARES_PARAMETERS}
        return limits.get(self.requirement, math.inf)


_minimize_lbfgs = partial(_minimize_with_line_search, "L-BFGS-B", maxcor=6, maxls=5)
_minimize_annealing = partial(_minimize_globally, "dual_annealing", maxiter=150, no_local_search=True)
_minimize_evolution = partial(_minimize_globally, "differential_evolution", maxiter=25, popsize=12, polish=False)

OPTIMIZERS = {
    "l-bfgs": OptimizerSpec("limited-memory quasi-Newton", _minimize_lbfgs),
    "adam": OptimizerSpec("momentum, with a step size for each parameter", _minimize_adam),
    "gradient-descent": OptimizerSpec("steepest descent, with an adaptive step size", _minimize_gradient_descent),
    "conjugate-gradient": OptimizerSpec("Polak-Ribière conjugate gradients", partial(_minimize_with_line_search, "CG")),
    "gauss-newton": OptimizerSpec("least squares", _minimize_gauss_newton, "residuals"),
    "levenberg-marquardt": OptimizerSpec("least squares in a trust region", _minimize_levenberg_marquardt, "residuals"),
    "powell": OptimizerSpec("line searches along conjugate directions", _minimize_powell, "values"),
    "nelder-mead": OptimizerSpec("the downhill simplex", _minimize_nelder_mead, "values"),
    "annealing": OptimizerSpec("simulated annealing, then Nelder-Mead", _minimize_annealing, "values"),
    "evolution": OptimizerSpec("differential evolution, then Nelder-Mead", _minimize_evolution, "values"),
}
"""Every optimizer but `auto`, which each stage resolves from its other options."""
