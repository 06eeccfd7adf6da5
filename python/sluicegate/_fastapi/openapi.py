"""Adding each operation's rates, headers and 429 to the OpenAPI document."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sluicegate._gate.limit import Limit
from sluicegate._gate.plan import Plan
from sluicegate._native import Rate

_FIELDS = {
    "X-RateLimit-Limit": "The limit that is closest to refusing",
    "X-RateLimit-Remaining": "What is left of that limit",
    "X-RateLimit-Reset": "When that limit resets, in Unix seconds",
    "RateLimit-Limit": "The limit that is closest to refusing",
    "RateLimit-Remaining": "What is left of that limit",
    "RateLimit-Reset": "Seconds until that limit resets",
    "RateLimit-Policy": "The limits that apply",
    "RateLimit": "What is left of each limit",
    "Retry-After": "Seconds to wait before trying again",
}
_PROBLEM = {
    **{name: {"type": "string"} for name in ["type", "title", "detail"]},
    **{name: {"type": "integer"} for name in ["status", "limit", "remaining"]},
    "reset_after_seconds": {"type": "integer"},
    "violated-policies": {"type": "array", "items": {"type": "string"}},
}


def document_limits(app: Any, plans: Callable[[], Iterable[tuple[str, str, Plan]]]) -> None:
    """Wraps `app.openapi`, unless that has been done. An app may replace it with its own."""
    generate = getattr(app, "openapi", None)
    if generate is None or hasattr(generate, "documents_limits"):
        return
    documented = None

    def openapi() -> Any:
        nonlocal documented
        if documented is None:
            # Compiling a plan adds its limits' dependencies, with their parameters, to the route.
            list(plans())
        if (schema := generate()) is not documented:
            for path, method, plan in plans():
                operation = schema.get("paths", {}).get(path, {}).get(method.lower())
                limits = [limit for limit, *_ in plan.budgets if not limit.shadow]
                if operation is not None and limits:
                    _document(operation.setdefault("responses", {}), limits, app)
            documented = schema
        return schema

    vars(openapi)["documents_limits"] = True
    app.openapi = openapi


def _document(responses: dict[str, Any], limits: list[Limit], app: Any) -> None:
    gate = limits[-1].gate
    refusal = responses.setdefault("429", {"description": "Too Many Requests"})
    rates = f"\n\nLimits: {', '.join(dict.fromkeys(map(_describe, limits)))}"
    refusal["description"] = refusal["description"].removesuffix(rates) + rates
    if gate._on_limit is None and 429 not in app.exception_handlers:
        schema = {"type": "object", "properties": _PROBLEM}
        refusal.setdefault("content", {"application/problem+json": {"schema": schema}})
    for status, response in responses.items():
        if status == "429" or status.startswith("2"):
            names = gate._options.field_names + ["Retry-After"] * (status == "429")
            response["headers"] = {name: _header(name) for name in names} | response.get(
                "headers", {}
            )


def _describe(limit: Limit) -> str:
    rate = str(limit.rate) if isinstance(limit.rate, Rate) else "a rate that depends on the caller"
    return rate if limit.name is None else f"{rate} ({limit.name})"


def _header(name: str) -> dict[str, Any]:
    kind = "string" if name in ("RateLimit", "RateLimit-Policy") else "integer"
    return {"description": _FIELDS[name], "schema": {"type": kind}}
