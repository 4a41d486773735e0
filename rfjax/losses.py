"""The losses that `Problem` and `fit` take, beside names and plain functions."""

from rfjax.model.losses import *  # noqa: F403
from rfjax.model.losses import __all__ as __all__
