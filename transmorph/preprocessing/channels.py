"""Conversion of multichannel images to the channels that are registered."""

import warnings

import torch

from transmorph.errors import InputWarning
from transmorph.geometry.image import Image


def average_channels(image: Image) -> Image:
    """Reduce a colour image or a time series to the mean of its channels, with a warning for a time series.

    Args:
        image: with any number of channels.

    Returns:
        `image` itself if it has one channel, and otherwise the float32 mean of the channels that have a finite value.
    """
    if len(image.data) == 1:
        return image
    if not image.colour:
        message = f"{image.name}: a series of {len(image.data)} volumes; their mean is registered."
        warnings.warn(message, InputWarning, stacklevel=2)
    channels = image.data.split(1)
    if image.data.is_floating_point():
        channels = tuple(channel for channel in channels if channel.isfinite().any()) or channels
    total = sum(channel.float() for channel in channels)
    return Image(torch.as_tensor(total / len(channels)), image.grid, image.name)


def select_channels(image: Image, channel_count: int) -> Image:
    """Keep the channels of an image if a network takes that many, and otherwise average them.

    Args:
        image: with any number of channels.
        channel_count: the channel count of each input of the network.

    Returns:
        An image with `channel_count` channels or with one.
    """
    return (
        Image(image.data, image.grid, image.name) if 1 < len(image.data) == channel_count else average_channels(image)
    )
