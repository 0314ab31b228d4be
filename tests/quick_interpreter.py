"""Spares Triton's interpreter work that changes no result, and takes most of its time."""

import dataclasses

import triton
from triton.language import core
from triton.runtime import interpreter


def install():
    _skip_overflow_checks()
    _patch_once_per_launch()
    if triton.__version__.startswith("3.6."):  # these rely on the fields of its classes
        _remember_block_types()
        _remember_shapes()
        _remember_numpy_types()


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


def _remember_block_types():
    """Each operation makes several, and each checks its shape and spells out its name."""
    known = {}
    describe = core.block_type.__init__

    def describe_once(block_type, element_ty, shape):
        sizes = [size.value if isinstance(size, core.constexpr) else size for size in shape]
        key = element_ty.name, *sizes, *map(type, sizes)  # a size of 4.0 must still be refused
        if key in known:
            vars(block_type).update(known[key])
        else:
            describe(block_type, element_ty, shape)
            known[key] = vars(block_type).copy()

    core.block_type.__init__ = describe_once


def _remember_shapes():
    """Each tensor wraps every one of its sizes in a constant with a type of its own."""
    known = {}
    make = core.tensor.__init__

    def make_quickly(tensor, handle, type):
        sizes = tuple(type.shape.values) if type.is_block() else ()
        if sizes in known:
            tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar
            tensor.shape, tensor.numel = known[sizes]
        else:
            make(tensor, handle, type)
            known[sizes] = tensor.shape, tensor.numel

    core.tensor.__init__ = make_quickly


def _remember_numpy_types():
    """It builds the whole table for each one that it looks up."""
    known = {}
    look_up = interpreter._get_np_dtype

    def look_up_once(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = look_up_once
