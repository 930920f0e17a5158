"""Time the ONNX export, and compare onnxruntime's displacement with PyTorch's.

    python -m benchmarks.experiments.network_onnx [brain] [all] [ARCHITECTURE:NDIM ...]

The default is `brain`, on a pair of `ixi` heads. `all` adds a small instance of each architecture in 2-D and 3-D, with
random weights, which takes several minutes.
"""

import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch

import transmorph as tm
from benchmarks.harness.datasets import get_case_list, read_manifest
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import time_call
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.checkpoint.onnx_export import write_onnx
from transmorph.preprocessing.network_input import NetworkPreprocessor

SWIN_OPTIONS = {"embed_dim": 8, "depths": [2], "heads": [2], "window": 2, "head_channels": 4, "patch_size": 4}
NETWORK_OPTIONS = {
    "transmorph": SWIN_OPTIONS | {"depths": [2, 1], "heads": [2, 2], "cues": True, "passes": [2, 1]},
    "half": SWIN_OPTIONS,
    "diff": SWIN_OPTIONS | {"integration_steps": 2},
    "bspline": SWIN_OPTIONS | {"integration_steps": 2},
    "bayes": SWIN_OPTIONS,
    "tvf": SWIN_OPTIONS | {"time_steps": 2},
    "affine": SWIN_OPTIONS,
    "voxelmorph": {"encoder_channels": [4], "decoder_channels": [4, 4]},
    "pyramid": {"passes": [2, 1], "features": [1, 1], "widths": [2, 2], "layers": [1, 1], "depths": [1], "heads": [1]},
}


def _load_brain_case() -> tuple[TrainedModel, list[torch.Tensor]]:
    model, case = TrainedModel.load("brain"), read_manifest(get_case_list("ixi"))[0]
    inputs = []
    for image in (tm.read_image(case[role]) for role in ("fixed", "moving")):
        positions = model.preprocessing.compute_network_grid(image.grid).positions
        inputs.append(model.preprocessing.sample_input(image, None, positions, torch.device("cpu"))[0])
    return model, inputs


def _create_random_case(name: str, ndim: int) -> tuple[TrainedModel, list[torch.Tensor]]:
    torch.manual_seed(0)
    network = tm.create_network(name, ndim, **NETWORK_OPTIONS[name]).eval()
    for weight in network.parameters():
        weight += 0.04 * torch.randn_like(weight)  # With its initial weights, the displacement is nearly zero.
    model = TrainedModel(network, NetworkPreprocessor((1.0,) * ndim, "RAS"[:ndim]))
    return model, list(torch.rand(2, 1, 1, *(11, 14, 9)[:ndim]))


@torch.no_grad()
def main() -> None:
    all_cases = ["brain", *(f"{name}:{ndim}" for name in NETWORK_OPTIONS for ndim in (2, 3))]
    print_header("Model", "Export", "File, MB", "Largest displacement, voxels", "Largest difference")
    for case in all_cases if "all" in sys.argv else sys.argv[1:] or ["brain"]:
        name, _, ndim = case.partition(":")
        model, (fixed, moving) = _create_random_case(name, int(ndim)) if ndim else _load_brain_case()
        with tempfile.TemporaryDirectory() as directory:
            _, seconds = time_call(write_onnx, model, path := Path(directory, "model.onnx"), fixed.shape[2:])
            session, size_mb = onnxruntime.InferenceSession(path), path.stat().st_size / 2**20
        actual = session.run(["displacement"], {"fixed": fixed.numpy(), "moving": moving.numpy()})[0]
        expected = model.network(fixed, moving).displacement.numpy()
        cells = f"{size_mb:.1f}", f"{abs(expected).max():.2f}", f"{abs(actual - expected).max():.0e}"
        print_row(f"`{name}`, {ndim}-D" if ndim else f"`{name}`", f"{seconds:.0f} s", *cells)


if __name__ == "__main__":
    main()
