"""`Depends(...)` in a limit: one more dependency on the route, which runs after all the others."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from starlette.requests import HTTPConnection

from sluicegate._gate.limit import Provided


def is_depends(option: object) -> bool:
    params = sys.modules.get("fastapi.params")
    return params is not None and isinstance(option, params.Depends)


def provide(operation: Any, needed: list[Provided]) -> None:
    """Has FastAPI work out these values, with the request's cache, and then run the late limits."""
    from fastapi import Depends
    from fastapi.dependencies.utils import get_parameterless_sub_dependant

    dependencies = operation.dependant.dependencies
    known = [value for found in dependencies for value in getattr(found.call, "provides", ())]
    if not set(needed) <= set(known):
        late = Depends(_late_limits(list(dict.fromkeys(known + needed))))
        ours = get_parameterless_sub_dependant(depends=late, path=operation.path_format)
        dependencies[:] = [*(d for d in dependencies if not hasattr(d.call, "provides")), ours]


def _late_limits(provided: list[Provided]) -> Any:
    names = {f"value_{nth}": value for nth, value in enumerate(provided)}

    async def rate_limits(connection: HTTPConnection, **values: object) -> None:
        if admission := connection.scope.get("sluicegate"):
            connection.scope["sluicegate.provided"] = {names[name]: values[name] for name in names}
            await admission.enforce(admission.plan.late, connection)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("connection", keyword, annotation=HTTPConnection)]
    parameters += [inspect.Parameter(name, keyword, default=names[name].marker) for name in names]
    vars(rate_limits).update(__signature__=inspect.Signature(parameters), provides=provided)
    return rate_limits
