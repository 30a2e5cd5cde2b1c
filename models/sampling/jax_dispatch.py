"""PyTensor's translation to JAX, imported without changing the user's `jax_enable_x64`.

PyTensor sets that option for the whole process when its JAX backend is first imported, and relies on it afterwards.
Our import must not set it. The user's own first use of the backend, such as `pm.sample(backend="jax")`, still must,
or it would run in float32. So the side effect is undone here, and deferred to that first use.
"""

import importlib
from collections.abc import Callable
from typing import Any

import jax
from pytensor.graph import FunctionGraph


def _import_jax_funcify() -> Callable[..., Any]:
    user_setting = jax.enable_x64.get_global()
    jax_funcify = importlib.import_module("pytensor.link.jax.dispatch").jax_funcify
    pytensor_setting = jax.enable_x64.get_global()
    jax.config.update("jax_enable_x64", user_setting)
    translate_graph = jax_funcify.dispatch(FunctionGraph)

    def apply_deferred_setting(graph: FunctionGraph, *args: Any, **kwargs: Any) -> Any:
        if not jax.enable_x64.value:  # our own calls are all inside `with jax.enable_x64()`
            jax.config.update("jax_enable_x64", True)
            jax_funcify.register(FunctionGraph, translate_graph)
        return translate_graph(graph, *args, **kwargs)

    if pytensor_setting and not user_setting:
        jax_funcify.register(FunctionGraph, apply_deferred_setting)
    return jax_funcify  # type: ignore[no-any-return]


jax_funcify = _import_jax_funcify()
