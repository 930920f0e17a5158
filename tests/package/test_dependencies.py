"""The consistency of pyproject.toml with the imports of the package."""

import ast
import re
import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import transmorph as tm
from transmorph.errors import require_extra
from transmorph.workflows.demo import create_demo_pair

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = dict(PROJECT["optional-dependencies"])
DEV = EXTRAS.pop("dev")
MONAI = EXTRAS.pop("monai")  # It is not in `dev`, and `require_monai` checks it.
OPTIONAL = {text for requirements in EXTRAS.values() for text in requirements}
# Lightning's logger imports the first, and Hydra its plugins.
INDIRECT = {"tensorboard", "hydra-joblib-launcher", "hydra-optuna-sweeper", "hydra-submitit-launcher"}
BUNDLED = {"triton"}  # PyTorch's CUDA build installs the version that it needs, and no other build uses it.


def get_package_names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


@pytest.fixture(scope="module")
def source_nodes():
    """Every AST node of the package."""
    return [node for file in (ROOT / "transmorph").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]


def test_declared_dependencies_match_imports(source_nodes):
    modules = {alias.name for node in source_nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in source_nodes if isinstance(node, ast.ImportFrom)}
    third_party = {module.partition(".")[0] for module in modules} - {"transmorph", *sys.stdlib_module_names}
    providers = metadata.packages_distributions()
    imported = get_package_names(providers.get(module, [module])[0] for module in third_party)
    assert (imported | INDIRECT) - BUNDLED - get_package_names([*OPTIONAL, "monai"]) == get_package_names(
        PROJECT["dependencies"]
    )


def test_require_extra_calls_match_declared_extras(source_nodes):
    required = {}
    for node in source_nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "require_extra":
            extra, *modules = map(ast.literal_eval, node.args)
            required.setdefault(extra, set()).update(get_package_names(modules))
    assert required == {extra: get_package_names(requirements) for extra, requirements in EXTRAS.items()}


def test_dev_extra_includes_all_extras_without_self_reference():
    """A tool that resolved the project's name on PyPI would find nothing, or an unrelated package."""
    assert set(DEV) >= OPTIONAL
    assert PROJECT["name"] not in get_package_names(DEV)


def test_only_monai_extra_caps_torch():
    def allows_latest_torch(requirements):
        return all(
            "2.16.0" in requirement.specifier
            for requirement in map(Requirement, requirements)
            if requirement.name == "torch"
        )

    assert allows_latest_torch(PROJECT["dependencies"] + DEV) and not allows_latest_torch(MONAI)
    assert "monai" not in get_package_names(PROJECT["dependencies"] + DEV)


def test_missing_extra_error_has_install_command(monkeypatch):
    require_extra("demo", "nilearn")
    monkeypatch.setitem(sys.modules, "nilearn", None)
    monkeypatch.setattr(sys, "executable", "/my envs/bin/python")
    with pytest.raises(tm.InputError, match=r"\A.*`demo`.*\Z") as error_info:
        create_demo_pair(0)
    command = shlex.split(str(error_info.value).partition("Install it: ")[2])
    assert command == ["/my envs/bin/python", "-m", "pip", "install", "nilearn"]


def test_dependencies_have_no_gpl_or_non_commercial_licence():
    pending, licences = get_package_names(PROJECT["dependencies"]) | get_package_names(OPTIONAL), {}
    while pending:
        package_metadata = metadata.metadata(name := pending.pop())
        # After its first line, the License field may quote the licences of bundled libraries.
        declared = [
            package_metadata.get("License-Expression", ""),
            package_metadata.get("License", "").partition("\n")[0],
        ]
        licences[name] = " ".join(declared + package_metadata.get_all("Classifier", []))
        for requirement in map(Requirement, package_metadata.get_all("Requires-Dist", [])):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                pending |= get_package_names([requirement.name]) - set(licences)
    assert "llvmlite" in licences
    assert not [name for name, text in licences.items() if re.search(r"(?i)\bA?GPL|non-?commercial|-NC-", text)]


def test_citation_and_changelog_match_version():
    assert f"\nversion: {tm.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\n## {tm.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
