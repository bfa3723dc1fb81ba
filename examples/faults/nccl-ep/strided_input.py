"""NCCL EP: `nccl.ep.Tensor` reads a sliced torch tensor as if it were contiguous, so the wrong rows are sent.

Wanted: the right rows, or an error. The wrapper keeps the tensor's address and shape, and drops its strides.

Run it with `python strided_input.py`, on one Hopper GPU.
"""

import nccl.core
import nccl.ep
import torch
from nccl.ep import Tensor

EXPERTS, TOKENS, HIDDEN = 4, 2, 2048

torch.cuda.set_device(0)
stream = torch.cuda.current_stream().cuda_stream
x = torch.randn(TOKENS, 2 * HIDDEN, dtype=torch.bfloat16, device="cuda")[:, :HIDDEN]
ids = torch.tensor([[0], [1]], device="cuda")  # token t chooses expert t
rows = torch.zeros(EXPERTS, TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
counts = torch.zeros(EXPERTS, dtype=torch.int32, device="cuda")

communicator = nccl.core.Communicator.init(1, 0, nccl.core.get_unique_id())
config = nccl.ep.GroupConfig(num_experts=EXPERTS, max_dispatch_tokens_per_rank=TOKENS, max_token_bytes=2 * HIDDEN)
group = nccl.ep.Group.create(communicator, config)
handle = group.create_handle(nccl.ep.Layout.EXPERT_MAJOR, Tensor(ids), stream=stream)
handle.dispatch(
    nccl.ep.DispatchInputs(tokens=Tensor(x)),
    nccl.ep.DispatchOutputs(tokens=Tensor(rows)),
    layout_info=nccl.ep.LayoutInfo(expert_counters=Tensor(counts)),
    config=nccl.ep.DispatchConfig(),
    stream=stream,
)
wrong = [token for token in range(TOKENS) if not torch.equal(rows[token, 0], x[token])]
handle.destroy()
group.destroy()
assert not wrong, f"the rows of tokens {wrong} are wrong"
