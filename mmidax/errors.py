"""Errors that a user can act on. The command line prints them without a traceback."""


class MmidaxError(Exception):
    """A failure whose message names the cause and the remedy."""


class InputError(MmidaxError, ValueError):
    """The data, settings or output folder cannot be used as given."""


class TrainingError(MmidaxError, RuntimeError):
    """Training cannot go on."""


class StoppedTogether(MmidaxError):
    """One process of several could not go on, and all of them raise this with its message."""
