"""What to tell the user when one network or one run fails, while the others go on."""

from hatchrun.utils.errors import HatchrunError, is_out_of_memory
from hatchrun.utils.user_code import place_of


def explain(error: Exception) -> str:
    if isinstance(error, HatchrunError):
        return str(error)
    if is_out_of_memory(error):
        return "It ran out of memory. Close other programs, or lower the input size."
    if isinstance(error, OSError):
        return f"{error}. Fix that and try again: what the store holds is not trained again."
    return f"{type(error).__name__}: {error} ({place_of(error)})"
