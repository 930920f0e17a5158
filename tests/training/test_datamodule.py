"""`RegistrationDataModule` under a user's own `Trainer`, and its splits."""

import re
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import transmorph as tm
from tests.helpers.training import SLICE_SHAPE, compose_train_config, write_manifest
from transmorph.training.data.splits import DataSplits


def create_module(override, **options):
    return tm.RegistrationDataModule(override.partition("=")[2], align=False, **options)


class BatchRecorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches, self.validation_indices = torch.nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch["moving"])
        return (self.weight * batch["moving"] - batch["fixed"]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.validation_indices.append(int(batch["index"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_recorder(datamodule, checkpoint=None, **options):
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(accelerator="cpu", max_epochs=3, enable_checkpointing="callbacks" in options, **options)
    trainer.fit(recorder := BatchRecorder(), datamodule=datamodule, ckpt_path=checkpoint)
    return recorder


def test_trainer_resumes_from_any_step_with_the_same_batches(slices, tmp_path):
    datamodule = create_module(slices, batch_size=2, augment={"degrees": 5})
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    expected = fit_recorder(datamodule, callbacks=[saver], num_sanity_val_steps=0)
    assert [batch.shape for batch in expected.batches] == [(2, 1, *SLICE_SHAPE[:2])] * 9
    assert len({batch.sum().item() for batch in expected.batches}) == 9
    assert expected.validation_indices == [0, 1] * 3
    for step in (1, 3, 4, 5, 6):
        actual = fit_recorder(datamodule, tmp_path / f"step={step}.ckpt")
        torch.testing.assert_close(actual.batches, expected.batches[step:], atol=0, rtol=0)
        assert actual.weight == expected.weight


def test_trainer_runs_without_validation_pairs(slices):
    recorder = fit_recorder(create_module(slices, val_fraction=0, batch_size=8))
    assert (len(recorder.batches), recorder.validation_indices) == (3, [])


def test_ranks_share_the_batches_of_one_process(slices):
    def load_epochs(batch_size, rank, world_size):
        datamodule, strategy = (
            create_module(slices, batch_size=batch_size),
            SimpleNamespace(root_device=torch.device("cpu")),
        )
        datamodule.trainer = SimpleNamespace(
            global_rank=rank, world_size=world_size, strategy=strategy, overfit_batches=0
        )
        loader = datamodule.train_dataloader()
        return torch.stack([batch["moving"] for _ in range(2) for batch in loader])

    expected = load_epochs(4, 0, 1)
    assert expected.shape[:2] == (4, 4)  # Six subjects need two full batches per epoch.
    assert all(load_epochs(2, rank, 2).equal(expected[:, rank::2]) for rank in range(2))


def add_noise(volume):
    return volume + 0.1 * torch.randn_like(volume)


def test_transforms_are_seeded_and_change_only_the_network_inputs(slices):
    def load_batch(transforms):
        return next(iter(create_module(slices, augment={"transforms": transforms}).train_dataloader()))

    baseline, state = load_batch(None), torch.get_rng_state()
    noisy = load_batch([add_noise])
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    torch.testing.assert_close(load_batch([add_noise]), noisy, atol=0, rtol=0)
    assert {name for name in noisy if not noisy[name].equal(baseline[name])} == {"augmented_fixed", "augmented_moving"}
    clipped = load_batch([{"_target_": "torch.nn.Hardtanh", "max_val": 0.25}])
    assert clipped["augmented_moving"].equal(baseline["moving"].clamp(max=0.25))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 2}, "There is no option data.batchsize"),
        ({"batch_size": "two"}, "data.batch_size=two must be above 0"),
        ({"augment": {"flip": 2}}, "augment.flip=2 must be from 0 to 1"),
        ({"patch": (8, 8, 8)}, "needs one number, or 2"),
        ({"channels": 2}, "data.channels=2, but the image has 1"),
        ({"fold": 1}, "data.fold=1 needs the number of folds"),
        ({"fold": 3, "fold_count": 3}, "data.fold=3 must be from 0"),
        ({"fold_count": 9}, "exceeds its 8 labelled subject(s)"),
        ({"fold_count": 2, "val_fraction": 0.5}, "Set one"),
        ({"val_fraction": 1}, "validate on fewer"),
        ({"augment": {"transforms": ["blur"]}}, "augment.transforms.0=blur is not a transform"),
        ({"augment": {"transforms": [lambda volume: volume[..., 1:]]}}, "changed the shape"),
        ({"augment": {"transforms": [lambda volume: dict(volume)["image"]]}}, "not the dictionary transform"),
    ],
)
def test_invalid_option_is_rejected(slices, options, message):
    with pytest.raises(tm.InputError, match=re.escape(message)):
        next(iter(create_module(slices, **options).train_dataloader()))


def read_split_names(directory, rows, source="subjects", **options):
    """Return the names of the training images and of the fixed validation images. No image is read."""
    for name in (cell for row in rows for cell in row.values() if cell.endswith(".nii")):
        (directory / name).write_text("unread")
    splits = tm.RegistrationDataModule(**{source: write_manifest(directory / "list.csv", rows)}, **options).splits
    return {subject.image.stem for subject in splits.train_subjects}, {
        pair.fixed.image.stem for pair in splits.validation_pairs
    }


def test_labelled_directory_is_split_by_default(tmp_path):
    for index in range(10):
        (tmp_path / f"{index}_image.nii").write_text("unread")
    assert not tm.RegistrationDataModule(tmp_path).splits.validation_pairs
    for index in range(10):
        (tmp_path / f"{index}_labels.nii").write_text("unread")
    splits = tm.RegistrationDataModule(tmp_path).splits
    assert (len(splits.train_subjects), len(splits.validation_pairs), len(splits.all_subjects)) == (8, 2, 10)
    assert tm.RegistrationDataModule(tmp_path, seed=1).splits == splits
    assert len(tm.RegistrationDataModule(tmp_path, val_fraction=0).splits.train_subjects) == 10
    config = compose_train_config(f"data.subjects={tmp_path}", f"out={tmp_path}")
    assert DataSplits.from_config(config) == splits
    (tmp_path / "resume.ckpt").touch()  # Runs of format 1 trained on all subjects.
    assert len(DataSplits.from_config(config).train_subjects) == 10


def test_validation_subjects_are_the_labelled_ones(tmp_path):
    rows = [{"image": f"{index}.nii", "labels": f"{index}_labels.nii" * (index < 5)} for index in range(30)]
    assert read_split_names(tmp_path, rows, val_fraction=1)[1] == set("01234")


@pytest.mark.parametrize(
    ("source", "create_row"),
    [
        ("subjects", lambda subject, visit: {"image": f"sub-{subject}_ses-{visit}.nii"}),
        ("subjects", lambda subject, visit: {"image": f"scan{subject}_{visit}.nii", "subject": f"p{subject}"}),
        ("pairs", lambda subject, visit: {"fixed": f"scan{subject}_{visit}.nii", "moving": f"base{subject}.nii"}),
        ("pairs", lambda subject, visit: {"fixed": f"sub-{subject}_{visit}.nii", "moving": "atlas.nii"}),
    ],
)
def test_folds_partition_the_subjects(tmp_path, source, create_row):
    splits = ["train"] * 5 + ["val"] * 2 + ["test"]
    rows = [create_row(index, visit) | {"split": split} for visit in "ab" for index, split in enumerate(splits)]
    folds = []
    for fold in range(3):
        train_names, val_names = read_split_names(tmp_path, rows, source, fold_count=3, fold=fold)
        train_subjects, val_subjects = (set(re.findall(r"\d", " ".join(names))) for names in (train_names, val_names))
        assert train_subjects == set("0123456") - val_subjects
        assert read_split_names(tmp_path, rows[::-1], source, fold_count=3, fold=fold) == (train_names, val_names)
        folds.append(val_subjects)
    assert sorted(map(len, folds)) == [2, 2, 3]
    assert set.union(*folds) == set("0123456")
