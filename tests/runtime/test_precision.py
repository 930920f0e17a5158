import pytest
import torch

from transmorph.runtime.precision import restrict_tf32


@pytest.mark.parametrize(("precision", "expected"), [("32-true", False), ("bf16-mixed", True), ("auto", True)])
def test_restrict_tf32_applies_only_to_full_precision(precision, expected):
    with restrict_tf32(precision):
        assert torch.backends.cudnn.allow_tf32 == expected
    assert torch.backends.cudnn.allow_tf32
