"""The Jinja settings that all pages share."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def create_template_environment(package: str) -> Environment:
    """Create an environment that escapes every value and rejects undefined names.

    Args:
        package: the package whose `assets` directory contains the templates.

    Returns:
        The environment.
    """
    return Environment(
        loader=PackageLoader(package, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
