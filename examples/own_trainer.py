"""Train on the NIfTI images of a directory with Lightning and MONAI: python examples/own_trainer.py DIRECTORY"""

import sys
from pathlib import Path

import lightning
from lightning.pytorch.callbacks import EarlyStopping
from monai import data, transforms

import transmorph as tm

files, keys = sorted(Path(sys.argv[1]).glob("*.nii*")), ["fixed", "moving"]  # Affinely aligned, with one shape.
pairs = [{"fixed": fixed, "moving": moving} for fixed in files for moving in files if fixed != moving]
steps = [transforms.LoadImaged(keys, ensure_channel_first=True), transforms.Orientationd(keys, "RAS", labels=None)]
dataset = data.CacheDataset(pairs, transforms.Compose([*steps, transforms.ScaleIntensityd(keys)]))

module = tm.RegistrationModule(tm.create_network("pyramid", ndim=3), tm.losses.LocalNCC(), lr=2e-3)
trainer = lightning.Trainer(max_epochs=10, callbacks=[EarlyStopping("val/loss", min_delta=0.01, patience=2)])
trainer.fit(module, data.DataLoader(dataset[2:], shuffle=True), data.DataLoader(dataset[:2]))

tm.save_model(module, "model.safetensors", spacing=dataset[0]["fixed"].pixdim.tolist(), orientation="RAS")
tm.register(files[0], files[1], model="model.safetensors", out="result")
