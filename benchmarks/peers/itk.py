"""SimpleITK, elastix and greedy as peers. `call_in_subprocess` runs these functions in the peers' interpreter."""

import importlib
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.harness.datasets import TOOLS, read_manifest
from benchmarks.harness.timing import time_call

sys.path.append(str(TOOLS))  # For its module `peers`.
# Takes the fixed path, the moving path and a temporary directory, and registers the pair. The function that it returns
# converts the result to a SimpleITK transform, which is not timed.
RegisterFunction = Callable[[str, str, Path], Callable[[], sitk.Transform]]
MIN_SAMPLE_COUNT = 10_000  # Per level. The 1% of the ITK notebooks is too few samples for a 2-D image.


def _create_multiresolution_method(fixed: sitk.Image) -> sitk.ImageRegistrationMethod:
    method = sitk.ImageRegistrationMethod()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0])
    method.SetMetricSamplingStrategy(method.RANDOM)
    voxel_counts = [fixed.GetNumberOfPixels() / factor ** fixed.GetDimension() for factor in (4, 2, 1)]
    fractions = [min(max(MIN_SAMPLE_COUNT / voxel_count, 0.01), 1) for voxel_count in voxel_counts]
    method.SetMetricSamplingPercentagePerLevel(fractions, 1)
    return method


def _register_linear(fixed: sitk.Image, moving: sitk.Image, identity: sitk.Transform) -> sitk.Transform:
    """Optimize a transform of the type of `identity` by Mattes mutual information, initialized from the moments."""
    mode = sitk.CenteredTransformInitializerFilter.MOMENTS
    transform = sitk.CenteredTransformInitializer(fixed, moving, identity, mode)
    method = _create_multiresolution_method(fixed)
    method.SetMetricAsMattesMutualInformation(50)
    method.SetOptimizerAsRegularStepGradientDescent(4.0, 1e-3, 200, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform)
    method.Execute(fixed, moving)
    return transform


def _create_euler_transform(ndim: int) -> sitk.Transform:
    return sitk.Euler2DTransform() if ndim == 2 else sitk.Euler3DTransform()


def _configure_simpleitk(stage: str) -> RegisterFunction:
    def register_pair(fixed_path: str, moving_path: str, directory: Path) -> Callable[[], sitk.Transform]:
        fixed, moving = (sitk.ReadImage(path, sitk.sitkFloat32) for path in (fixed_path, moving_path))
        ndim = fixed.GetDimension()
        identity = _create_euler_transform(ndim) if stage == "rigid" else sitk.AffineTransform(ndim)
        linear = _register_linear(fixed, moving, identity)
        if stage == "rigid":
            return lambda: linear
        method, bspline = _create_multiresolution_method(fixed), sitk.BSplineTransformInitializer(fixed, [2] * ndim)
        method.SetMetricAsCorrelation()
        method.SetOptimizerAsLBFGS2(solutionAccuracy=1e-5, numberOfIterations=20)
        method.SetMovingInitialTransform(linear)
        method.SetInitialTransformAsBSpline(bspline, scaleFactors=[1, 2, 3])
        method.Execute(fixed, moving)
        return lambda: sitk.CompositeTransform([linear, bspline])

    return register_pair


def _configure_elastix_rigid(align_centres: bool = True) -> RegisterFunction:
    import itk

    parameters = itk.ParameterObject.New()
    parameter_map = parameters.GetDefaultParameterMap("rigid")
    parameter_map["AutomaticTransformInitialization"] = [str(align_centres).lower()]
    parameter_map["WriteResultImage"] = ["false"]
    parameters.AddParameterMap(parameter_map)
    itk.ImageFileReader, itk.ElastixRegistrationMethod  # noqa: B018  (Triggers ITK's lazy loading before the timing.)

    def register_pair(fixed_path: str, moving_path: str, directory: Path) -> Callable[[], sitk.Transform]:
        images = [itk.imread(path, itk.F) for path in (fixed_path, moving_path)]
        method = itk.ElastixRegistrationMethod.New(*images, parameter_object=parameters)
        method.Update()
        result = method.GetTransformParameterObject().GetParameterMap(0)
        transform = _create_euler_transform(images[0].ndim)
        transform.SetCenter([float(value) for value in result["CenterOfRotationPoint"]])
        transform.SetParameters([float(value) for value in result["TransformParameters"]])
        return lambda: transform

    return register_pair


PEERS = {
    "simpleitk-rigid": partial(_configure_simpleitk, "rigid"),
    "simpleitk-bspline": partial(_configure_simpleitk, "bspline"),
    "elastix-rigid": _configure_elastix_rigid,
    "elastix-rigid-from-headers": partial(_configure_elastix_rigid, align_centres=False),
}


def register_cases(peer: str, case_list: str, output_directory: str) -> float:
    """Register every pair of a case list.

    Unlike ../shared/tools/peers.py, this does not score the transforms, which would count towards the peer's memory.

    Args:
        peer: a key of `PEERS`, here or in ../shared/tools/peers.py.
        case_list: the CSV file.
        output_directory: receives <id>/transform.h5 for each case.

    Returns:
        The mean seconds to read and register a pair.
    """
    register_pair, durations = (PEERS.get(peer) or importlib.import_module("peers").PEERS[peer])(), []
    for case in read_manifest(case_list):
        with tempfile.TemporaryDirectory() as directory:
            get_transform, seconds = time_call(register_pair, case["fixed"], case["moving"], Path(directory))
            durations.append(seconds)
            Path(output_directory, case["id"]).mkdir(parents=True)
            sitk.WriteTransform(get_transform(), Path(output_directory, case["id"], "transform.h5"))
    return float(np.mean(durations))


def write_field(transform: str, fixed: str, output: str) -> float:
    """Convert a transform to one float32 displacement field.

    Args:
        transform: the transform file.
        fixed: the image file that defines the field's grid.
        output: the field file to write.

    Returns:
        The seconds, including reading and writing.
    """

    def convert_file() -> None:
        converter = sitk.TransformToDisplacementFieldFilter()
        converter.SetReferenceImage(sitk.ReadImage(fixed))
        converter.SetOutputPixelType(sitk.sitkVectorFloat32)
        sitk.WriteImage(converter.Execute(sitk.ReadTransform(transform)), output)

    return time_call(convert_file)[1]


def map_landmarks(directory: str) -> tuple[list[list[float]], float]:
    """Register two 2-D images with elastix, configured as in ../shared/tools/peers.py.

    Args:
        directory: contains fixed.npy, moving.npy and the fixed landmarks, points.npy.

    Returns:
        The landmarks (N, 2) mapped to the moving image, in pixels, and the registration's seconds.
    """
    import peers

    paths = [f"{directory}/{role}.mha" for role in ("fixed", "moving")]
    for path in paths:
        sitk.WriteImage(sitk.GetImageFromArray(np.load(Path(path).with_suffix(".npy")).T), path)
    get_transform, seconds = time_call(peers.elastix(), *paths, Path(directory))
    return list(map(get_transform().TransformPoint, np.load(f"{directory}/points.npy").tolist())), seconds
