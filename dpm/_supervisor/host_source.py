"""What gives a job its hosts while it runs: Slurm, or a command of the user's."""

from collections.abc import Collection, Mapping

from dpm._base.host_lists import Hosts


class HostSource:
    """A source asks in a thread of its own. Only the constructor, find_lost and close may block."""

    is_followed = False  # whether the job takes every slot that comes, rather than those it wants

    def hosts(self) -> Hosts:
        """Return those that the job may use from now on, with those to keep longest first."""
        raise NotImplementedError

    def slurm_jobs(self) -> Mapping[str, str]:
        """Return the job that holds each host, if they can be reached only through Slurm."""
        return {}

    def want(self, size: int) -> None:
        """Seek hosts until ``hosts`` has that many slots. It replaces any earlier wish."""

    def describe_wait(self) -> str | None:
        """Say what is being waited for and why, if anything."""
        return None

    def take_refusal(self) -> str | None:
        """Return why no more will come for the wish, once. The source has then dropped the rest."""
        return None

    def has_looked_since(self, moment: float) -> bool:
        """Whether ``hosts`` is as new as that reading of ``time.monotonic``. If not, it will be."""
        return True

    def find_lost(self) -> list[str]:
        """Ask now, and return the hosts that have been taken away from the job."""
        return []

    def retire(self, names: Collection[str]) -> None:
        """Leave these out of ``hosts``, though the job may still have processes there."""

    def keep_only(self, names: Collection[str]) -> None:
        """Give back all other hosts, unless the wish needs them. No process is left on those."""

    def close(self) -> None:
        """Give back all."""
