"""A 2-D encoder from timm, which is imported only when one is created."""

from typing import Any

from torch import Tensor, nn

from transmorph.errors import InputError, require_extra
from transmorph.networks.layers.padding import crop_to_shape, pad_to_multiple
from transmorph.networks.options import OPTION_CHOICES, TIMM_PREFIX, BackboneOptions


class TimmEncoder(nn.Module):
    """The feature pyramid of a timm model, for images of any shape.

    Args:
        options: supplies `encoder`, `pretrained`, `in_channels` and `checkpointing`.

    Attributes:
        strides: the downsampling factor of each stage, finest first.
        stage_channels: the channel count of each stage.
    """

    def __init__(self, options: BackboneOptions) -> None:
        super().__init__()
        require_extra("timm", "timm")
        from timm.layers import freeze_batch_norm_2d

        # The statistics of a batch of one pair, at each pass's resolution, would differ from the running averages.
        self.model = freeze_batch_norm_2d(_create_feature_extractor(options))
        self.strides = tuple(self.model.feature_info.reduction())
        self.stage_channels = tuple(self.model.feature_info.channels())
        self.is_channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        is_pyramid = len(self.strides) > 1 and self.strides == tuple(
            self.strides[0] << n for n in range(len(self.strides))
        )
        options.require_condition(
            "encoder",
            is_pyramid and self.strides[0] in OPTION_CHOICES["patch_size"],
            f"a model whose strides double from 2 or more, such as timm:resnet18, but has {list(self.strides)}",
        )
        if options.checkpointing:
            self.model.set_grad_checkpointing()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Encode images at every stage's resolution.

        Args:
            images: (B, in_channels, *S).

        Returns:
            For stage i, finest first, features (B, stage_channels[i], *ceil(S / strides[i])).
        """
        outputs = self.model(pad_to_multiple(images, self.strides[-1:] * 2))
        return [
            crop_to_shape(x.movedim(-1, 1) if self.is_channels_last else x, [-(-n // stride) for n in images.shape[2:]])
            for x, stride in zip(outputs, self.strides, strict=True)
        ]


def _create_feature_extractor(options: BackboneOptions) -> nn.Module:
    import timm

    # `options` has rejected `hf-hub:` and `local-dir:`, so a model file can only select one of timm's own classes.
    name = options.encoder.removeprefix(TIMM_PREFIX)
    options.require_condition("encoder", timm.is_model(name), "timm: and a name from timm.list_models()")
    try:
        config = timm.get_pretrained_cfg(name)
        size_options: dict[str, Any] = {"strict_img_size": False} if config and config.fixed_input_size else {}
        return timm.create_model(
            name, options.pretrained, features_only=True, in_chans=options.in_channels, **size_options
        )
    except OSError as error:
        raise InputError(
            f"the weights of {options.encoder} cannot be downloaded ({_get_first_line(error)}). "
            "Check the connection, or omit pretrained."
        ) from error
    except (RuntimeError, TypeError, AssertionError, NotImplementedError) as error:
        raise InputError(
            f"{options.encoder} cannot encode images of any size and {options.in_channels} channels, with "
            f"pretrained={options.pretrained} ({_get_first_line(error)}). Choose a model such as timm:resnet18."
        ) from error


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".:")
