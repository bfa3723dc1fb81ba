"""What the kernels have to tell the host. The words are in host memory, so reading them needs no sync."""

from collections.abc import Sequence

import torch

from ep.contract.config import Config
from ep.contract.errors import InputError, PeerError
from ep.kernels import signals

_PHASES = {
    signals.COUNTS.value: "dispatch (counts)",
    signals.ROWS.value: "dispatch (rows)",
    signals.READY.value: "combine (ready)",
    signals.READ.value: "combine (read)",
}
_CAUSES = (
    "timed out{after} waiting for rank {peer}",
    "cannot go on, because rank {peer} refused its call,",
    "cannot go on, because rank {peer} has given up,",
)
_PEER_FAILURE: int = signals.PEER_FAILURE.value
_MAX_RANKS: int = signals.MAX_RANKS.value


class DeviceStatus:
    def __init__(
        self, config: Config, device: torch.device, rank: int, members: Sequence[int], segment_tokens: int
    ) -> None:
        self._config = config
        self._rank = rank
        self.members = members  # the ranks of this node that are not masked
        self._segment_tokens = segment_tokens
        self._tensor = torch.zeros(signals.STATUS_WORDS, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._words = memoryview(self._tensor.numpy().data)
        self.address = self._tensor.data_ptr()

    @property
    def num_rows(self) -> int:
        return self._words[signals.NUM_ROWS.value]

    def raise_peer_failure(self) -> None:
        """The failure word's encoding is described in `ep.kernels.signals`."""
        word = self._words[_PEER_FAILURE]
        if not word:
            return
        passed_on_from, failure = divmod(word, 2**32)
        fault_code, phase = divmod(failure - 1, 4)
        cause, local_peer = divmod(fault_code, _MAX_RANKS)
        if passed_on_from:
            waiter = passed_on_from - 1
            peer = waiter - waiter % len(self.members) + local_peer
            who = f"rank {self._rank} has no result: on another node, rank {waiter}"
            after = ""  # that rank's timeout may differ from this one's
        else:
            peer = self.members[local_peer]
            who = f"rank {self._rank}"
            after = f" after {self._config.timeout_s:g} s"
        what = _CAUSES[cause].format(after=after, peer=peer)
        raise PeerError(f"{who} {what} in {_PHASES[phase]}; only close() works now")

    def raise_flagged(self) -> None:
        """Raise whatever any kernel so far has flagged. Flags stay set."""
        failure, bad_slot, needed, _, overfull = self._words.tolist()
        if bad_slot:
            token, slot = divmod(bad_slot - 1, self._config.top_k)
            raise InputError(
                f"rank {self._rank}, token {token % self._segment_tokens}, slot {slot}: topk_ids holds an expert id "
                f"out of range (-1 to {self._config.num_experts - 1}); the slot was skipped"
            )
        if needed:
            rows, peer = divmod(needed, _MAX_RANKS)
            raise InputError(
                f"rank {self.members[peer]} would receive at least {rows} rows, "
                f"but max_recv_rows is {self._config.max_recv_rows}"
            )
        if overfull:
            rows, peer = divmod(overfull, _MAX_RANKS)
            raise InputError(
                f"an expert of rank {self.members[peer]} would receive {rows} rows, which is more than its batch "
                "holds: that is max_tokens rows for each rank, and at most max_recv_rows"
            )
        if failure:
            self.raise_peer_failure()
