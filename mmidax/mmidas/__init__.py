"""MMIDAS: coupled mixture VAEs that find discrete types and the continuous state within them."""

from mmidax.mmidas.algorithm import algorithm

__all__ = ["algorithm"]
