# The public API. Type checkers read this list, and so does __init__.py.

from . import losses as losses
from .errors import InputError as InputError
from .geometry.grid import Grid as Grid
from .geometry.image import Image as Image
from .geometry.resample import resample as resample
from .geometry.transform import Affine as Affine
from .geometry.transform import Transform as Transform
from .io.images import read_image as read_image
from .io.images import write_image as write_image
from .io.transforms import read_transform as read_transform
from .io.transforms import write_transform as write_transform
from .networks.checkpoint.model import load_model as load_model
from .networks.checkpoint.saving import save_model as save_model
from .networks.registry import create_network as create_network
from .ops.warp import integrate as integrate
from .ops.warp import warp as warp
from .solvers.dense.stage import Dense as Dense
from .solvers.linear.stage import Linear as Linear
from .solvers.parametric.bspline import BSpline as BSpline
from .solvers.parametric.polynomial import Polynomial as Polynomial
from .solvers.parametric.polynomial import Projective as Projective
from .stage import ImagePair as ImagePair
from .stage import Stage as Stage
from .stage import StageResult as StageResult
from .training.data.datamodule import RegistrationDataModule as RegistrationDataModule
from .training.module import RegistrationModule as RegistrationModule
from .workflows.apply.workflow import apply as apply
from .workflows.compare.workflow import compare as compare
from .workflows.convert.workflow import convert as convert
from .workflows.evaluate.workflow import evaluate as evaluate
from .workflows.fuse import fuse as fuse
from .workflows.label import label as label
from .workflows.measure import measure as measure
from .workflows.motion.workflow import motion as motion
from .workflows.register.result import Result as Result
from .workflows.register.workflow import register as register
from .workflows.segment.workflow import segment as segment
from .workflows.template import template as template

__version__: str
