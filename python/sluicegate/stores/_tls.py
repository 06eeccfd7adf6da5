"""What a URL asks of TLS, in any of the ways that drivers and hosts spell it."""

from __future__ import annotations

import enum
import ssl
from dataclasses import dataclass

from sluicegate._native import StoreError
from sluicegate.stores._url import Url


class Mode(enum.IntEnum):
    """From the least strict to the most, under libpq's names."""

    DISABLE = 0
    ALLOW = 1
    PREFER = 2
    REQUIRE = 3
    VERIFY_CA = 4
    VERIFY_FULL = 5


_MODES = {
    "disable": Mode.DISABLE,
    "disabled": Mode.DISABLE,
    "allow": Mode.ALLOW,
    "prefer": Mode.PREFER,
    "preferred": Mode.PREFER,
    "require": Mode.REQUIRE,
    "required": Mode.REQUIRE,
    "no-verify": Mode.REQUIRE,
    "skip-verify": Mode.REQUIRE,
    "verify-ca": Mode.VERIFY_CA,
    "verify-full": Mode.VERIFY_FULL,
    "verify-identity": Mode.VERIFY_FULL,
}
# How OpenSSL's codes for a refused certificate end.
REFUSALS = (
    "CERTIFICATE_VERIFY_FAILED",
    "UNKNOWN_CA",
    "CERTIFICATE_REQUIRED",
    "BAD_CERTIFICATE",
    "CERTIFICATE_EXPIRED",
)
_NO_CHECK = ("no-verify", "skip-verify", "accept-invalid-certs")


def _switch(on: Mode | None, off: Mode | None = None) -> dict[str, Mode | None]:
    return {"true": on, "false": off, "1": on, "0": off}


# Each option's values, and the mode that each asks for.
_OPTIONS: dict[str, dict[str, Mode | None]] = {
    "sslmode": {**_MODES},
    "ssl": _switch(Mode.REQUIRE, Mode.DISABLE) | _MODES | {"": Mode.REQUIRE},
    "tls": _switch(Mode.VERIFY_FULL, Mode.DISABLE) | _MODES,
    "use_ssl": _switch(Mode.REQUIRE, Mode.DISABLE),
    "require_ssl": _switch(Mode.REQUIRE),
    "ssl_disabled": _switch(Mode.DISABLE),
    "ssl_verify_cert": _switch(Mode.VERIFY_CA),
    "verify_server_certificate": _switch(Mode.VERIFY_CA),
    "ssl_verify_identity": _switch(Mode.VERIFY_FULL),
    "ssl_check_hostname": _switch(Mode.VERIFY_FULL),
    "sslaccept": {"strict": Mode.VERIFY_FULL, "accept-invalid-certs": Mode.REQUIRE},
    "sslfactory": {"org.postgresql.ssl.nonvalidatingfactory": None},
}
_CHECKS = ("ssl_verify_cert", "verify_server_certificate")


@dataclass
class Tls:
    """Where the options disagree, the strictest counts. `mode` is `None` if none gives one."""

    mode: Mode | None = None
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    waives_checks: bool = False

    @classmethod
    def take_from(cls, url: Url) -> Tls:
        tls = cls(
            None, url.take("ssl_ca", "sslrootcert"), url.take("ssl_cert"), url.take("ssl_key")
        )
        if url.is_from_prisma and not (tls.ca or tls.key):  # There `sslcert` is the server's.
            tls.ca, tls.cert = tls.cert, None
        modes = []
        for name, values in _OPTIONS.items():
            for given in url.take_all(name):
                value = _from_json(given).lower().replace("_", "-")
                if value not in values:
                    wanted = " or ".join(it for it in values if it and not it.isdigit())
                    raise url.invalid(f"{name} must be {wanted}")
                modes.append(values[value])
                tls.waives_checks |= value in _NO_CHECK or (name in _CHECKS and not values[value])
        tls.mode = max((mode for mode in modes if mode is not None), default=None)
        return tls

    def context_mode(self) -> Mode | None:
        """The mode for a driver that takes a context. A file asks for TLS, and a CA for checks."""
        if self.mode == Mode.DISABLE or not (self.ca or self.cert or self.key):
            return self.mode
        least = Mode.VERIFY_CA if self.ca and not self.waives_checks else Mode.REQUIRE
        return max(self.mode or least, least)

    def is_required(self) -> bool:
        return (self.context_mode() or Mode.DISABLE) >= Mode.REQUIRE

    def context(self) -> ssl.SSLContext:
        """Make one for each connection, since its files may be replaced."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA need not be a root.
        mode = self.context_mode() or Mode.PREFER
        context.check_hostname = mode == Mode.VERIFY_FULL
        try:
            if mode < Mode.VERIFY_CA:
                context.verify_mode = ssl.CERT_NONE
            elif self.ca and self.ca != "system":
                context.load_verify_locations(self.ca)
            else:
                context.load_default_certs()
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except (FileNotFoundError, IsADirectoryError, PermissionError, ssl.SSLError) as error:
            raise StoreError(f"cannot read a certificate or its key: {error}") from None
        return context


def is_untrusted(error: BaseException | None) -> bool:
    """Whether either side has refused the other's certificate."""
    reason = getattr(error, "reason", None) if isinstance(error, ssl.SSLError) else None
    return isinstance(error, ssl.SSLCertVerificationError) or (reason or "").endswith(REFUSALS)


def _from_json(value: str) -> str:
    """Node.js drivers take `ssl={"rejectUnauthorized":true}`, and PlanetScale hands that out."""
    modes = {
        '{"rejectUnauthorized":true}': "verify-full",
        '{"rejectUnauthorized":false}': "no-verify",
    }
    return modes.get(value.replace(" ", ""), value)
