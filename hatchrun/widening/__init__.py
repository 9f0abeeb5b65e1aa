"""Function-preserving widening (Net2Net) of any model, found from its traced graph."""

from hatchrun.widening.channels import Channels, WideningError, widen
from hatchrun.widening.padding import pad, unpad

__all__ = ["Channels", "WideningError", "pad", "unpad", "widen"]
