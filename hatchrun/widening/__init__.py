"""Function-preserving widening (Net2Net) of any model, found from its traced graph."""

from hatchrun.widening.channels import Channels, WideningError, widen

__all__ = ["Channels", "WideningError", "widen"]
