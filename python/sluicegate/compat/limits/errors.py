"""What goes wrong with storages."""


class ConfigurationError(Exception):
    """A storage or a strategy cannot be set up as asked."""


class ConcurrentUpdateError(Exception):
    """For a storage of the user's own that gave up on a contended key."""

    def __init__(self, key: str, attempts: int) -> None:
        super().__init__(key, attempts)

    def __str__(self) -> str:
        return "{} was still contended after {} attempts to update it".format(*self.args)


class StorageError(Exception):
    """Holds a storage's own error, under `wrap_exceptions=True`."""

    def __init__(self, storage_error: Exception) -> None:
        super().__init__(storage_error)
        self.storage_error = storage_error
