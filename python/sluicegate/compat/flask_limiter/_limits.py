"""The classes with which users describe limits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from sluicegate.compat._native import enforce_flask_stack

from .._web.declared import Declared, Stack, check_plain
from .util import _address_of, _current_request, get_remote_address

if TYPE_CHECKING:
    from flask import Response

    from ._extension import Limiter
    from ._request_limit import RequestLimit

Rate = str | Callable[[], str]
Target = TypeVar("Target")


@dataclass(unsafe_hash=True)
class Limit:
    """A default limit with options of its own."""

    limit_provider: Rate
    key_function: Callable[[], str] | None = None
    scope: str | Callable[[str], str] | None = None
    cost: int | Callable[[], int] | None = None
    shared: bool = False
    methods: Sequence[str] | None = field(default=None, hash=False)
    per_method: bool = False
    error_message: str | Callable[[], str] | None = None
    meta_limits: Iterable[Rate | MetaLimit] | None = field(default=None, hash=False)
    exempt_when: Callable[[], bool] | None = None
    deduct_when: Callable[[Response], bool] | None = None
    on_breach: Callable[[RequestLimit], Response | None] | None = None
    finalized: bool = True
    """If false, it takes the limiter's `default_limits_*` or `application_limits_*` options."""
    override_defaults: bool = field(default=False, init=False)

    def _declare(self, default_key: Callable[[], str]) -> Declared:
        key, scope = self.key_function or default_key, self.scope
        check_plain("key_func", key)
        for option in ("exempt_when", "deduct_when", "on_breach"):
            if getattr(self, option) is not None:
                check_plain(option, getattr(self, option))
        return Declared(
            _of_request("the rate", self.limit_provider),
            key_func=_address_of if key is get_remote_address else lambda _: key(),
            scope=(lambda _, endpoint: scope(endpoint)) if callable(scope) else scope,
            cost=1 if self.cost is None else _of_request("cost", self.cost),
            shared=self.shared,
            methods=self.methods,
            per_method=self.per_method,
            error_message=self.error_message,
            meta_limits=declare_all(MetaLimit, self.meta_limits, key),
            exempt_when=_of_request("exempt_when", self.exempt_when),
            deduct_when=self.deduct_when,
            on_breach=self.on_breach,
            override_defaults=self.override_defaults,
        )


@dataclass(unsafe_hash=True)
class ApplicationLimit(Limit):
    """One budget for all routes."""

    scope: str | Callable[[str], str] | None = field(default="global", kw_only=True)
    shared: bool = field(default=True, init=False)


@dataclass(unsafe_hash=True)
class MetaLimit(Limit):
    """A limit on refusals. A client that has used it up is refused everything."""

    key_function: Callable[[], str] | None = field(default=None, kw_only=True)
    scope: str | Callable[[str], str] | None = field(default="meta", kw_only=True)
    shared: bool = field(default=True, init=False)
    meta_limits: None = field(default=None, init=False)
    deduct_when: None = field(default=None, init=False)


@dataclass(unsafe_hash=True)
class RouteLimit(Limit):
    """Decorates a function or a blueprint, or limits a `with` block."""

    _: KW_ONLY
    override_defaults: bool = False
    limiter: Limiter

    def __post_init__(self) -> None:
        self.limiter._note_features(self._declared)

    @property
    def _declared(self) -> Declared:
        """Equal limits share one `Declared`, so a limit that is declared again applies once."""
        known = self.limiter._declared
        options = tuple(tuple(it) if isinstance(it, list) else it for it in vars(self).values())
        if len(known) >= 1024:
            known.clear()
        try:
            declared = known.get(options)
        except TypeError:  # An option that cannot be hashed.
            return self._declare(self.limiter._default_key())
        return declared or known.setdefault(options, self._declare(self.limiter._default_key()))

    def __call__(self, obj: Target) -> Target:
        return cast(Target, self.limiter._apply(self, obj))

    def __enter__(self) -> None:
        if self.limiter.enabled:
            enforce_flask_stack(self.limiter, Stack(self._declared), _current_request())

    def __exit__(self, *exc_info: object) -> None:
        return None


def declare_all(
    kind: type[Limit], limits: Any, default_key: Callable[[], str], **options: Any
) -> list[Declared]:
    """`limits` is one or several. `options` go to those that have none of their own."""
    is_one = isinstance(limits, (str, Limit)) or callable(limits)
    options = {name: value for name, value in options.items() if value is not None}
    declared = []
    for limit in [limits] if is_one else limits or ():
        if not isinstance(limit, Limit):
            limit = kind(limit, **options)
        elif not limit.finalized:
            limit = replace(limit, **options)
        declared.append(limit._declare(default_key))
    return declared


def _of_request(option: str, value: Any) -> Any:
    """Adapts a callable to take the request, which Flask-Limiter's callables are not given."""
    if not callable(value):
        return value
    check_plain(option, value)
    return lambda _: value()
