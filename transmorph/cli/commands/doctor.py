"""`transmorph doctor`."""

from transmorph.cli.options import DeviceOption
from transmorph.errors import TransmorphError

_STATUS_LABELS = {None: "", True: "  ok", False: "  FAILED"}


def doctor(device: DeviceOption = "auto") -> None:
    """Print versions and devices. On a GPU, check every CUDA kernel against its reference and time one pair."""
    from transmorph.runtime.device import select_device
    from transmorph.workflows.doctor import run_diagnostics

    failed_checks = []
    for subject, result, has_passed in run_diagnostics(select_device(device)):
        print(f"{subject:<32}{result}{_STATUS_LABELS[has_passed]}", flush=True)
        if has_passed is False:
            failed_checks.append(subject)
    if failed_checks:
        raise TransmorphError(
            f"These checks failed: {', '.join(failed_checks)}. "
            "Set TRANSMORPH_KERNELS=reference to run without the CUDA kernels, and report the output above."
        )
