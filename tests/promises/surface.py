"""The public names and signatures, as text. `python -m tests.promises.surface` renews the snapshot."""

import importlib
import inspect
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = [
    "",
    ".layout",
    ".integrations.accelerate",
    ".integrations.asgi",
    ".integrations.dcp",
    ".integrations.lightning",
]
MODULES += [".integrations.torch", ".integrations.transformers"]
ONLY_RECEIVED = {"Statistics", "Storage", "Tensor", "TensorFile", "TensorInfo", "TensorWriter", "Transfer"}
ONLY_RECEIVED |= {"ReadAhead", "Update"}
ONLY_RECEIVED |= {"Trainer"}  # its arguments are those of transformers
# Classes that callers are handed, by the call that gives them.
HANDED_OUT = {
    "SimBackend.create_stream()": "_devices.sim:SimStream",
}
PROTOCOLS = "await enter exit aenter aexit aiter iter len contains getitem eq hash dlpack dlpack_device array call"


def signature(function):
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(plain)) + (", a coroutine" if inspect.iscoroutinefunction(function) else "")


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("asynctensor")]
    names = {key for base in ours for key in (*vars(base), *getattr(base, "__annotations__", ()))}
    for key in sorted(names):
        if not key.startswith("_") or key.strip("_") in PROTOCOLS.split() and key.startswith("__"):  # noqa: RUF021
            value = getattr(cls, key, None)
            yield f"{name}.{key}" + (signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else "")


def lines():
    for suffix in MODULES:
        module = importlib.import_module("asynctensor" + suffix)
        for key in module.__all__:
            name, value = f"at{suffix}.{key}", getattr(module, key)
            if inspect.isclass(value) and issubclass(value, Exception):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3] or [Exception])
                yield from (f"{name}.{attribute}" for attribute in vars(value("")) if not attribute.startswith("_"))
            elif not inspect.ismodule(value):
                yield name + ("" if key in ONLY_RECEIVED else signature(value))  # their constructors are no promise
            if inspect.isclass(value):
                yield from members(name, value)
    for name, where in HANDED_OUT.items():
        module, _, key = where.partition(":")
        yield from members(f"at.{name}", getattr(importlib.import_module(f"asynctensor.{module}"), key))

    from asynctensor._cli.arguments import parser

    for command, each in parser()._subparsers._group_actions[0].choices.items():
        yield from (
            f"asynctensor {command} {flag}"
            for action in each._actions
            for flag in action.option_strings or [action.metavar]
        )


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(set(lines()))))
