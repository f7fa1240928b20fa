"""The command line. Commands import what they need when they run, so that --help is quick."""

import sys
import time
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from mmidax import signals
from mmidax.cli import commands, failures
from mmidax.run import console
from mmidax.run.collector import few_full_collections

app = App(
    name="mmidax",
    help="Find discrete cell types, and the continuous state within each, in single-cell data.",
    version=lambda: version("mmidax"),
    default_parameter=Parameter(negative=(), show_default=False),
    help_format="plaintext",
    result_action="return_value",
)
app.command(commands.demo)
app.command(commands.fit)
app.command(commands.inclust)
app.command(commands.predict)
app.command(commands.extend)
app.command(commands.generate)
app.command(commands.edit)
app.command(commands.report)
app.command(commands.simulate)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    clock = console.command_began.set(time.monotonic())
    try:
        with console.logging_to_stderr(), warnings.catch_warnings(), signals.raising_stopped():
            if not sys.warnoptions:
                warnings.simplefilter("ignore")  # Libraries' warnings are for programmers.
            with few_full_collections():
                app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        print(f"Error: {error} See --help.", file=sys.stderr)
        return 2
    except (Exception, signals.Stopped) as error:
        return failures.explain(error)
    finally:
        console.command_began.reset(clock)
    return 0
