"""Resolution of option values by name, with hints for the names that other toolkits use."""

from collections.abc import Iterable

from transmorph.errors import InputError

# Names in elastix, ITK and ANTs. The methods here are similar but not identical, so these are hints, not aliases.
_EXTERNAL_NAMES = {
    "stage": {
        "dense": "syn syncc synonly deformable nonrigid nonlinear",
        "rigid": "euler eulertransform versorrigid3d",
        "bspline": "ffd bsplinetransform bsplinesyn",
        "landmarks:tps": "tps thinplatespline splinekerneltransform",
        "projective": "homography perspective",
    },
    "metric": {
        "mi": "mattes mattesmi mutualinformation mattesmutualinformation advancedmattesmutualinformation",
        "nmi": "normalizedmutualinformation",
        "lncc": "cc antsneighborhoodcorrelation",
        "ncc": "gc correlation advancednormalizedcorrelation",
        "mse": "msd meansquares advancedmeansquares",
        "gradient": "ngf",
    },
    "optimizer": {
        "auto": "asgd adaptivestochasticgradientdescent",
        "l-bfgs": "bfgs lbfgsb quasinewtonlbfgs",
        "gradient-descent": "sgd standardgradientdescent regularstepgradientdescent",
        "nelder-mead": "simplex amoeba",
        "evolution": "cmaevolutionstrategy oneplusoneevolutionary",
    },
}


def resolve_choice(option_name: str, value: object, choices: Iterable[str]) -> str:
    """Match a value to one of the choices, ignoring letter case, spaces, hyphens and underscores.

    Args:
        option_name: the option's name in the error message.
        value: the received value.
        choices: the valid names.

    Returns:
        The matching element of `choices`.
    """
    choices_by_key, key = {_normalize_name(choice): choice for choice in choices}, _normalize_name(value)
    if choice := choices_by_key.get(key):
        return choice
    external_names = _EXTERNAL_NAMES.get(option_name, {})
    hint = "".join(f" The nearest is {name}." for name, synonyms in external_names.items() if key in synonyms.split())
    if "," in key and option_name in ("metric", "optimizer"):
        hint = f" One {option_name} applies to all stages. To use another, rerun with this result as initial transform."
    raise InputError(f"Unknown {option_name} {value!r}.{hint} Choose from {', '.join(choices_by_key.values())}.")


def _normalize_name(name: object) -> str:
    return str(name).lower().translate(str.maketrans("é", "e", "-_ "))


def validate_variant(stage_name: str, variant: str, variants: tuple[str, ...]) -> None:
    """Raise `InputError` unless a stage has the requested variant.

    Args:
        stage_name: the stage's name in the error message.
        variant: the received value.
        variants: the valid names.
    """
    if variant not in variants:
        raise InputError(f"The {stage_name} stage has no variant {variant!r}. Choose from {', '.join(variants)}.")
