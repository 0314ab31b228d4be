"""Spares Triton's interpreter two kinds of work that change no result, and take about half of its time."""

import dataclasses

from triton.runtime import interpreter


def install():
    _skip_overflow_checks()
    _patch_once_per_launch()


def _skip_overflow_checks():
    """It repeats every integer operation in 64 bits, for an assertion that it makes only with `debug`."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_per_launch():
    """Whenever a kernel calls a function, it patches all of `triton.language` for that function's module again."""
    patched_modules = set()
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None  # only a launch uses the result, to undo its patches, and its call is the first
        patched_modules.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **options):
        patched_modules.clear()
        return launch(*args, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
