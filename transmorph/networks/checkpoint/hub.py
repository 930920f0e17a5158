"""Model files on the Hugging Face Hub."""

import re
from pathlib import Path

from transmorph.errors import InputError, require_extra

HUB_PREFIX = "hf:"
_REFERENCE = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+(/[\w.-]+)*))?", re.ASCII)


def download_model_file(source: str, file_name: str) -> Path:
    """Download one file of a repository into huggingface_hub's cache, or find it there.

    Args:
        source: `hf:OWNER/NAME`, optionally followed by `@` and a branch, a tag or a commit.
        file_name: the file's path in the repository.

    Returns:
        The cached file.
    """
    reference = _REFERENCE.fullmatch(source.removeprefix(HUB_PREFIX).strip())
    if reference is None or ".." in source:
        raise InputError(f"{source}: expected hf:OWNER/NAME or hf:OWNER/NAME@REVISION.")
    require_extra("hub", "huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(reference["repository"], file_name, revision=reference["revision"]))
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"{source}: the model is not in the local cache, and the Hub cannot be reached. "
            "Check the name, the connection and HF_HUB_OFFLINE."
        ) from error
    except errors.EntryNotFoundError as error:
        raise InputError(f"{source}: the repository has no {file_name}. Name one that contains a model.") from error
    except (OSError, ValueError, errors.XetDownloadError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".:")
        raise InputError(
            f"{source}: the download failed ({cause}). Check the name; a private model needs `hf auth login`."
        ) from error
