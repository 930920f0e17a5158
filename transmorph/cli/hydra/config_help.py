"""`--help` of `train` and `infer`, read from the YAML files: Hydra would take a second and drop the comments."""

import re
from importlib.resources import files
from pathlib import Path


def format_config_help(script: str) -> str:
    """Fill Hydra's help template with the config groups and the commented options.

    Args:
        script: `train` or `infer`.

    Returns:
        The help text.
    """
    import yaml

    directory = Path(str(files("transmorph.configs")))
    text = (directory / f"{script}.yaml").read_text("utf-8")
    config, shared_config = (
        yaml.safe_load(document) for document in (text, (directory / "quiet.yaml").read_text("utf-8"))
    )
    groups = [
        f"{group}: {', '.join(sorted(file.stem for file in (directory / group).glob('*.yaml')))}"
        + f" (by default {default})" * bool(default)
        for entry in config["defaults"]
        for group, default in (entry.items() if isinstance(entry, dict) else ())
        if (directory / group).is_dir()
    ]
    options = re.sub(r"(?m)\A(#.*\n)*|^(defaults|hydra):\n( .*\n|\n(?= ))*", "", text).strip()
    header = config["hydra"]["help"]["header"].replace("$APP_CONFIG_GROUPS", "\n".join(groups))
    return (
        shared_config["hydra"]["help"]["template"].replace("${hydra.help.header}", header).replace("$CONFIG", options)
    )
