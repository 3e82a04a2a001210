"""The backends. Each takes a flat function and its arguments, and gives NumPy arrays."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np

Flat = Callable[..., list[Any]]

_INSTALL = {
    "iree": 'pip install "lastbit[iree]"',
    "cpu": "unset JAX_PLATFORMS",
    "cuda": 'pip install "jax[cuda13]"',
    "gpu": 'pip install "jax[cuda13]"',
    "rocm": 'pip install "jax[rocm]"',
    "tpu": 'pip install "jax[tpu]"',
}
_IREE_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    "--iree-llvmcpu-link-embedded=false",  # float64 functions come from the system's libm
    "--iree-llvmcpu-target-cpu=host",
    "--mlir-disable-threading",
)


def _other_platforms() -> list[str]:
    default = jax.extend.backend.get_backend()
    return [name for name, client in jax.extend.backend.backends().items() if client is not default]


def default_names() -> tuple[str, ...]:
    return ("xla", "eager", *_other_platforms(), "iree")


def check(names: Sequence[str]) -> None:
    choices = dict.fromkeys([*default_names(), *_INSTALL])
    wrong = [name for name in names if name not in choices]
    if wrong or not names:
        fault = f"There is no backend {wrong[0]!r}" if wrong else "Name a backend"
        raise ValueError(f"{fault}. The choices are {', '.join(choices)}.")


def _is_present(name: str) -> bool:
    try:
        if name == "iree":
            return all(importlib.util.find_spec(f"iree.{part}") for part in ("compiler", "runtime"))
        return name in ("xla", "eager") or bool(jax.devices(name))
    except (ImportError, RuntimeError, ValueError):
        return False


def absence(name: str) -> str | None:
    """The command that installs a backend, if it is absent."""
    return None if _is_present(name) else _INSTALL[name]


def versions(names: Sequence[str]) -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    if "iree" in names and _is_present("iree"):
        found["iree"] = importlib.metadata.version("iree-base-compiler")
    return found


def _on_platform(name: str, fun: Flat, inputs: Sequence[Any]) -> Sequence[Any]:
    device = jax.devices(name)[0]
    with jax.default_device(device):
        return jax.jit(fun)(*jax.device_put(list(inputs), device))


def _on_iree(fun: Flat, inputs: Sequence[Any]) -> Sequence[Any]:
    import iree.compiler
    import iree.runtime

    # It runs on one device, so the program must carry no sharding.
    arrays = [np.asarray(x).astype(jax.typeof(x).dtype) for x in inputs]
    types = [
        jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=jax.typeof(x).weak_type)
        for array, x in zip(arrays, inputs, strict=True)
    ]
    lowered = jax.jit(fun, keep_unused=True).lower(*types)
    binary = iree.compiler.compile_str(
        lowered.as_text(),
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=_IREE_FLAGS,
    )
    results = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync").main(*arrays)
    results = results if isinstance(results, tuple | list) else [] if results is None else [results]
    # IREE's integers have no sign.
    return [
        np.array(x.to_host()).view(like.dtype) if like.dtype.kind in "iu" else np.array(x.to_host())
        for x, like in zip(results, lowered.out_info, strict=True)
    ]


def run(name: str, fun: Flat, inputs: Sequence[Any]) -> list[np.ndarray]:
    runners: dict[str, Callable[[Flat, Sequence[Any]], Sequence[Any]]] = {
        "xla": lambda fun, inputs: jax.jit(fun)(*inputs),
        "eager": lambda fun, inputs: fun(*map(jax.numpy.asarray, inputs)),
        "iree": _on_iree,
    }
    results = runners.get(name, functools.partial(_on_platform, name))(fun, inputs)
    return [
        np.asarray(jax.numpy.asarray(x) if isinstance(x, int | float | complex) else x)
        for x in results
    ]
