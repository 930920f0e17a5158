"""Time every mode of `segment` and `fuse`, the automatic mask and the report, on inputs of three sizes.

    python -m benchmarks.experiments.masks [FILTER ...] [--dimensions 2 3] [--sizes 0 1 2] [--commands] [--cpu-time]

FILTER selects the modes whose name contains it. A cell has the seconds and the increase in peak memory.
`segment` and `fuse` read and write files. With --commands each runs in a new process, whose total memory is reported.
The 2-D images are scikit-image's, and the volumes are a head phantom. No default was tuned on them.
"""

import argparse
import ctypes
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from scipy import ndimage
from skimage import data

import transmorph as tm
from benchmarks.harness import phantoms
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import TRANSMORPH, get_peak_gb, run_command
from transmorph.geometry.random import create_random_field
from transmorph.report.html.scene import ReportScene
from transmorph.segmentation.foreground import compute_foreground_mask

SHAPES = {2: [(150, 100), (600, 400), (1896, 1264)], 3: [(32, 38, 32), (92, 110, 94), (198, 237, 203)]}
# The positional arguments and the options of each mode. `@name` is a placeholder for the input of that name.
MODES = {
    "segment mean-shift": ("@image", {}),
    "segment box": ("@image", {"box": "@box"}),
    "segment strokes": ("@image", {"seeds": "@seeds"}),
    "segment objects": ("@objects", {"method": "objects"}),
    **{f"fuse {rule}": ("@anatomy", "@uptake", {"rule": rule}) for rule in ("edges", "overlay", "paper")},
}


def _write_2d_inputs(directory: Path, shape: tuple[int, ...]) -> dict[str, str]:
    """Resize the photographs to `shape`, but tile the coins, so that a larger image has more objects."""
    seeds = np.zeros((100, 100), np.uint8)
    seeds[30, 35:60] = seeds[10:70, 45] = 1
    seeds[:, 5] = seeds[97] = 2
    images = {
        "image": PIL.Image.fromarray(data.coffee()).resize(shape),
        "seeds": PIL.Image.fromarray(seeds).resize(shape, PIL.Image.Resampling.NEAREST),
        "objects": PIL.Image.fromarray(np.tile(data.coins(), (5, 5))).crop((0, 0, *shape)),
        "anatomy": PIL.Image.fromarray(data.camera()).resize(shape),
        "uptake": PIL.Image.fromarray(data.astronaut()).resize(shape),
    }
    for name, image in images.items():
        image.save(directory / f"{name}.png", compress_level=1)
    box = np.multiply([(0.27, 0.03), (0.7, 0.8)], shape)
    return {f"@{name}": str(directory / f"{name}.png") for name in images} | {"@box": ",".join(map(str, box.flat))}


def _write_3d_inputs(directory: Path, shape: tuple[int, ...]) -> dict[str, str]:
    """Write a head phantom. The box encloses the ventricles, and the seeds mark them and the background in a slice."""
    grid, coarse_grid = phantoms.create_head_grid(shape), phantoms.create_head_grid([length // 2 for length in shape])
    image, labels = phantoms.render_head(grid, phantoms.IDENTITY, seed=0)
    seeds, slice_index = torch.zeros_like(labels), int(0.54 * shape[2])
    seeds[slice_index, :: shape[1] // 12] = 2 - (labels[slice_index, :: shape[1] // 12] == 4).byte()
    uptake = torch.tensor([0.0, 8, 3, 10, 0])[phantoms.render_head(coarse_grid, phantoms.IDENTITY, seed=0)[1].long()]
    uptake = torch.from_numpy(ndimage.gaussian_filter(uptake, 3 / coarse_grid.spacing[::-1]))
    paths = {name: directory / f"{name}.nii.gz" for name in ("image", "seeds", "uptake")}
    grid.write_volume(image, paths["image"])
    grid.write_volume(seeds, paths["seeds"])
    coarse_grid.write_volume(uptake, paths["uptake"])
    paths |= dict.fromkeys(("objects", "anatomy"), paths["image"])
    box = np.multiply([(0.38, 0.33, 0.46), (0.62, 0.63, 0.62)], shape)
    return {f"@{name}": str(path) for name, path in paths.items()} | {"@box": ",".join(map(str, box.flat))}


def _measure_function(function: Callable[[], object], cpu_time: bool) -> str:
    clock = time.process_time if cpu_time else time.perf_counter
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident memory to the current value.
    initial_gb, start = get_peak_gb(os.getpid()), clock()
    function()
    return f"{clock() - start:.2f} s, {1024 * (get_peak_gb(os.getpid()) - initial_gb):.0f} MB"


def _measure_mode(mode: str, inputs: dict[str, str], as_command: bool, cpu_time: bool) -> str:
    image_path = Path(inputs["@image"])
    if mode not in MODES:
        image = tm.read_image(image_path)
        if mode == "automatic mask":
            return _measure_function(partial(compute_foreground_mask, image), cpu_time)
        field = create_random_field(image.grid, np.random.default_rng(0), rms_mm=3, smoothness_mm=20)
        labels = tm.Image(image.data[:1] // 100, image.grid)
        return _measure_function(ReportScene(image, image, tm.Affine(), field, labels, labels).encode_layers, cpu_time)
    command, (*placeholders, options) = mode.split()[0], MODES[mode]
    paths = [inputs[placeholder] for placeholder in placeholders]
    options = {key: inputs.get(value, value) for key, value in options.items()}
    options["out"] = image_path.with_name("out" + "".join(image_path.suffixes))
    if not as_command:
        return _measure_function(partial(getattr(tm, command), *paths, **options, overwrite=True), cpu_time)
    flags = [f"--{key}={value}" for key, value in options.items()]
    run = run_command(*TRANSMORPH, command, *paths, *flags, "--overwrite")
    return f"{run.cpu_seconds if cpu_time else run.seconds:.2f} s, {1024 * run.peak_gb:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--dimensions", type=int, nargs="+", default=[2, 3], choices=SHAPES)
    parser.add_argument("--sizes", type=int, nargs="+", default=[0, 1, 2], help="0 is the smallest")
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="report CPU time, for a machine under load")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    modes = [*MODES, *(() if args.commands else ("automatic mask", "report"))]
    modes = [mode for mode in modes if any(substring in mode for substring in args.filters)]
    for ndim in args.dimensions:
        shapes = [SHAPES[ndim][size] for size in args.sizes]
        write_inputs = _write_2d_inputs if ndim == 2 else _write_3d_inputs
        print_header(f"{ndim}-D", *("x".join(map(str, shape)) for shape in shapes))
        with tempfile.TemporaryDirectory() as directory:
            input_sets = [write_inputs(Path(tempfile.mkdtemp(dir=directory)), shape) for shape in shapes]
            for mode in modes:
                _measure_mode(mode, input_sets[0], as_command=False, cpu_time=False)  # Loads the kernels.
                print_row(mode, *(_measure_mode(mode, inputs, args.commands, args.cpu_time) for inputs in input_sets))


if __name__ == "__main__":
    main()
