"""MONAI's transforms under `augment.transforms`."""

import pytest
import torch

from tests.helpers.training import SLICE_SHAPE, create_pair_dataset, write_subjects

pytest.importorskip("monai")


def test_random_transform_is_seeded_by_the_sample(tmp_path):
    transforms = "augment.transforms=[{_target_:monai.transforms.RandGaussianNoise,prob:1,std:0.02,sample_std:false}]"
    dataset = create_pair_dataset(f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE)}", transforms)
    sample, other_sample = dataset[0], dataset[1]
    torch.testing.assert_close(dataset[0], sample, atol=0, rtol=0)
    assert type(sample["augmented_fixed"]) is torch.Tensor
    for batch in (sample, other_sample):
        noise = (batch["augmented_fixed"] - batch["fixed"])[(batch["fixed"] - 0.5).abs() < 0.4]
        assert noise.std().item() == pytest.approx(0.02, rel=0.25)
