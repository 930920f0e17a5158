"""The resampling of a series through a chain with per-frame transforms."""

from collections.abc import Callable, Iterator
from itertools import repeat

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.resample import Resampler
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.images import FrameStream
from transmorph.workflows.apply.source import SourceImage
from transmorph.workflows.transform_chain import TransformChain


def resample_frames(
    chain: TransformChain, source: SourceImage, grid: Grid, create_resampler: Callable[..., Resampler]
) -> FrameStream:
    """Resample each frame once, through the composition of its transforms.

    Args:
        chain: has at least one link with per-frame transforms.
        source: a series with as many frames, or a single image, which is repeated for every frame.
        grid: the output grid.
        create_resampler: creates the resampler for a transform.

    Returns:
        The frames, which are resampled lazily.
    """
    indices = [index for index, link in enumerate(chain.links) if link.frame_transforms is not None]
    name, frame_count = chain.links[indices[0]].name, chain.frame_count or 0
    if source.image.colour:
        raise InputError(f"{source.image.name}: the series {name} cannot transform a colour image. Convert it to grey.")
    if source.frames is not None and source.frames.frame_count != frame_count:
        raise InputError(
            f"{source.image.name} has {source.frames.frame_count} frames, but {name} has transforms for {frame_count}. "
            "Use the series that was corrected, or one of equal length; for one frame's transform, specify its file."
        )
    # The links after the last per-frame one are the same for every frame, so they are evaluated once.
    split_index = indices[-1] + 1
    frame_chain, shared_chain = TransformChain(chain.links[:split_index]), TransformChain(chain.links[split_index:])
    shared_transform = shared_chain.to_transform()
    if not shared_chain.is_linear:
        shared_transform = DisplacementFieldTransform.from_displacement(shared_transform.shift_on(grid), grid)
    sigmas = create_resampler(chain.to_transform()).sigmas

    def generate_frames() -> Iterator[Image]:
        for index, frame in enumerate(source.frames or repeat(source.image, frame_count)):
            transform = shared_transform.then(frame_chain.select_frame(index).to_transform())
            resampler = create_resampler(transform, antialias=False)
            resampler.sigmas = sigmas  # Smoothing that varied between frames would look like signal.
            yield resampler(frame)

    return FrameStream(grid, frame_count, source.frames.time_step if source.frames else None, generate_frames)
