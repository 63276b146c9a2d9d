"""What a core does for its host and for the run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Seat:
    """XLA's ordinals follow the chips' wiring: a host's need not be in a row, and 0 is anywhere."""

    ordinal: int
    host_ordinal: int
    count_on_host: int

    @classmethod
    def among(cls, hosts: Sequence[str], ordinal: int) -> "Seat":
        """`hosts` names the host of each ordinal."""
        mine = hosts[ordinal]
        return cls(ordinal, hosts[:ordinal].count(mine), hosts.count(mine))

    @property
    def is_master(self) -> bool:
        """It writes the run's files, and so does its caller."""
        return self.ordinal == 0

    @property
    def leads_host(self) -> bool:
        """It downloads for its host, and speaks to that host's caller."""
        return self.host_ordinal == 0
