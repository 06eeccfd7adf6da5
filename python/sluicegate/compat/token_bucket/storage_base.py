"""What a storage of the user's own must do."""

from abc import ABC, abstractmethod


class StorageBase(ABC):
    @abstractmethod
    def get_token_count(self, key: str | bytes) -> float:
        """The tokens in this key's bucket, without refilling it first."""

    @abstractmethod
    def replenish(self, key: str | bytes, rate: float, capacity: int) -> None:
        """Adds what the bucket has earned, at `rate` tokens a second. A new one starts full."""

    @abstractmethod
    def consume(self, key: str | bytes, num_tokens: float) -> bool:
        """Takes all of the tokens or none, and says which."""
