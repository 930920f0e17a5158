"""The help and the option errors of train.py and infer.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.hydra_commands import assert_rejected
from transmorph.training import runner

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(("script", "expected"), [("train", "oasis"), ("infer", "model: null")])
def test_help_lists_options(run_command, script, expected):
    status, out, errors = run_command(script, "--help")
    assert (status, errors) == (0, "")
    assert expected in out


def test_uninstalled_checkout_finds_configs():
    # Under -S the libraries are there, but the hook of an editable install is not run.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-S", ROOT / "train.py", "--help"], env=environment, text=True)
    assert "oasis" in output


@pytest.mark.parametrize(
    ("options", "network", "similarity"),
    [
        ("network.checkpointing=true", {"checkpointing": True}, None),
        ("+network.checkpointing=true", {"checkpointing": True}, None),
        ("network=half network.encoder=timm:resnet18", {"encoder": "timm:resnet18"}, None),
        ("metric=paper-mse", {}, {"_target_": "transmorph.losses.MSE"}),
        ("network=diff +network.window=2", {"window": 2}, None),
        ("+loss.similarity.delta=2 loss.similarity._target_=own.Huber", {}, {"_target_": "own.Huber", "delta": 2}),
        ("experiment=jhu loss.similarity={_target_:own.Huber}", {}, {"_target_": "own.Huber"}),
    ],
)
def test_overrides_are_normalized(run_command, monkeypatch, options, network, similarity):
    configs = []
    monkeypatch.setattr(runner, "train_network", lambda config, progress: configs.append(config))
    assert run_command("train", "experiment=quick", "data.subjects=s.csv", "out=run", *options.split())[0] == 0
    assert network.items() <= configs[0].network.items()
    assert similarity in (None, configs[0].loss.similarity)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("out=", "Set out=..."),
        ("experiment=null", "take a name"),
        ("~network.name", "no name"),
        ("data=3", "data"),
        ("out=file/run", "this is a file"),
        ("out=/proc/run", "/proc"),
        ("-m out=file/run", "file/run"),
        ("init=absent", "absent: no such model"),
        ("nodes=2", "srun or torchrun"),
        ("devices=0", "devices=0 must be above 0"),
        ("optimizer.name=sgd", "optimizer.name was renamed to optimizer"),
        ("loss.landmarks=1", "needs training pairs with landmarks"),
        ("+loss.terms.a=1", "must be a loss config"),
        ("+loss.terms.a={weight:1}", "has no _target_"),
        ("+loss.terms.a={_target_:absent.Loss}", "PYTHONPATH"),
        ("+loss.terms.a={_target_:torch.nn.MSELoss}", "set loss.terms.a.takes"),
        ("+loss.terms.a={_target_:transmorph.losses.MSE,weight:-1}", "0 or more"),
        ("+loss.terms.a={_target_:transmorph.losses.MSE,mask:brain}", "label IDs"),
        ("+loss.terms.a={_target_:transmorph.losses.Bending,mask:[2]}", "loss.terms.a.weight needs labels"),
        ("+loss.terms.diffusion={_target_:transmorph.losses.MSE}", "that name is reserved"),
        ("+network._target_=torch.nn.Identity", "Module with weights"),
        ("data.subjects=", "Set the training data"),
        ("data.subjects=absent.csv", "absent.csv: there is no such file"),
        ("data.pairs=cases.csv", "either"),
        ("data.atlas=absent.nii", "absent.nii: there is no such file"),
        ("data.atlas_labels=a.nii", "without data.atlas"),
        ("loss.dice=1", "needs labels"),
        ("experiment=quik", "quick"),
        ("stepz=3", "no option stepz; perhaps steps"),
        ("augment.shift=2", "augment.shift was renamed to augment.translation"),
        ("+augment.shift=2", "augment.shift was renamed to augment.translation"),
        ("lr=0.1", "perhaps optimizer.lr"),
        ("optimizer.rate=0.1", "optimizer.rate was renamed to optimizer.lr"),
        ("+optimizer.clip=1", "optimizer.clip was renamed to trainer.gradient_clip_val"),
        ("batch_size=2", "perhaps data.batch_size"),
        ("network.windw=2", "unknown network option windw"),
        ("trainer.min_steps=2", "+trainer.min_steps=VALUE"),
        ("data.fold=1", "Set data.fold_count"),
        ("-m hydra/launcher=local,joblib", "cannot sweep over its own options"),
        ("loss.similarity=mi", "similarity=NAME"),
        ("+loss.terms.a={_target_:torch.nn.L1Loss,takes:images}", "+loss.terms.a.mask=none"),
        ("+loss.terms.a={_target_:torch.nn.L1Loss,takes:field}", "called as loss(field)"),
        ("+network._target_=torch.nn.PReLU", "forward(fixed, moving)"),
        ("+data.size=3", "size"),
        ("steps", "steps"),
        ("steps=many", "steps: Value 'many'"),
        ("steps=1,2", "multirun"),
        ("-m steps=1,2 stepz=3", "no option stepz"),
        ("-m hydra/launcher=ray", "submitit_slurm"),
        ("--config-dir absent", "no such directory"),
        ("--config-path configs", "--config-dir DIR experiment=NAME"),
        ("steps=0", "steps=0 must be above 0"),
        ("minutes=inf", "minutes=inf"),
        ("seed=-1", "seed=-1"),
        ("augment.flip=2", "from 0 to 1"),
        ("data.patch=1", "data.patch=[1] must be 2 or more"),
        ("data.patch=[8,8,8]", "2 for these 2-D images"),
        ("data.spacing=-1.5", "data.spacing=[-1.5] must be above 0"),
        ("data.orientation=RL", "RASLPI"),
        ("data.orientation=RAS", "data.orientation"),
        ("data.intensity_range=[5,1]", "[low,high]"),
        ("device=tpu", "Unknown device"),
        ("precision=8", "Unknown precision"),
        ("+network.width=3", "unknown network option width"),
        ("+network.ndim=3", "derived from the images"),
        ("+loss.similarity.window=4", "odd number"),
    ],
)
def test_invalid_train_option_is_rejected_before_loading_images(
    run_command, data_directory, monkeypatch, options, message
):
    Path("file").touch()
    monkeypatch.delattr(runner, "RegistrationDataModule")
    assert_rejected(
        run_command("train", f"data.subjects={data_directory / 'unlabeled.csv'}", "out=run", *options.split()), message
    )
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "Set out=..."),
        ("train -m seed=0,1", "Set out=..."),
        ("infer checkpoint=m out=o", "There is no option checkpoint; perhaps model is meant"),
        ("infer model=null out=o", "Set model=..."),
        ("infer", "Set model=... and out=..."),
        ("train --out run --subjects scans", "so out=... and not --out"),
        ("infer model=absent out=o fixed=a moving=b", "absent: no such model"),
        ("infer modle=m out=o", "perhaps model"),
        ("infer -m model=m out=o hydra/sweeper=optuna", "Omit hydra/sweeper"),
        ("train model=m out=o", "perhaps init"),
        ("infer model=m out=o fixed=a", "Specify a fixed and a moving image"),
        ("infer model=m out=o fixed=a moving=b threads=all", "threads"),
    ],
)
def test_missing_input_is_rejected_in_one_line(run_command, arguments, message):
    assert_rejected(run_command(*arguments.split()), message)


def test_renamed_option_in_experiment_file_is_rejected(run_command, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "outdated.yaml").write_text("# @package _global_\naugment:\n  shift: 2.0\n")
    outcome = run_command("train", "--config-dir", tmp_path, "experiment=outdated", "data.subjects=s.csv", "out=run")
    assert_rejected(outcome, "augment.shift was renamed to augment.translation")
