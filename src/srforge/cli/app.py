"""The list of commands, and what becomes of their errors."""

import functools
import gc
import importlib
import shlex
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

from srforge.cli import compare, export, predict, score, start, train
from srforge.cli.output import notices
from srforge.errors import UserError, is_out_of_memory

COMMANDS: tuple[Callable[..., None], ...] = (
    start.demo,
    start.init,
    train.check,
    train.train,
    compare.sweep,
    predict.threshold,
    compare.test,
    score.score,
    predict.predict,
    export.export,
    export.average,
)

MISTAKE = 2
INTERRUPTED = 130

_LESS_MEMORY = {
    **dict.fromkeys(
        ["check", "train"],
        "Lower training.batch_size or training.patch_size, or validate on smaller images",
    ),
    "predict": "Choose smaller tiles, such as --tile 128",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    debug = "--debug" in tokens
    try:
        with notices():
            _app(own_process=arguments is None)([token for token in tokens if token != "--debug"])
    except CycloptsError as error:
        print(f"{error}\nAdd --help to see what is accepted.", file=sys.stderr)
        return MISTAKE
    except Exception as error:
        if not debug and is_out_of_memory(error):
            print(_lack_of_memory(error, tokens[0]), file=sys.stderr)
            return 1
        if debug or not isinstance(error, UserError | OSError):
            raise
        print(error, file=sys.stderr)
        if not isinstance(error, UserError):
            return 1
        if error.remedy_option:
            print(f"  {shlex.join(['srforge', *tokens, error.remedy_option])}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        if debug:
            raise
        return INTERRUPTED
    return 0


def _lack_of_memory(error: Exception, command: str) -> str:
    found = str(error).strip() or type(error).__name__
    remedy = _LESS_MEMORY.get(command, "Use smaller images or a smaller model")
    advice = f"{remedy}; or free some memory and run the same command again."
    return "\n".join([f"Out of memory: {found}", *getattr(error, "__notes__", ()), advice])


def _app(own_process: bool) -> App:
    app = App(
        name="srforge",
        help="Train and judge super-resolution and other dense-prediction models.",
        help_epilogue="Add --debug to any command to see the traceback of an error.",
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        exit_on_error=False,
        print_error=False,
        suppress_keyboard_interrupt=False,
        result_action="return_none",
    )
    for position, command in enumerate(COMMANDS):
        app.command(_after_torch(command) if own_process else command, sort_key=position)
    return app


def _after_torch(command: Callable[..., None]) -> Callable[..., None]:
    """Hide torch's objects from the garbage collector, which would spend a second on them."""

    @functools.wraps(command)
    def run(*args: object, **options: object) -> None:
        gc.disable()
        importlib.import_module("torch")
        gc.freeze()
        gc.enable()
        command(*args, **options)

    return run
