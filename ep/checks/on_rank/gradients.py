"""Autograd through dispatch and combine, against a dense MoE layer in float64."""

from functools import partial

import numpy as np
import torch

from ep.checks.case import Trip
from ep.checks.on_rank.backward_hazards import Checkpointed, as_gradient, with_strided_gradient
from ep.checks.on_rank.execute import Executor
from ep.checks.on_rank.trip_state import TripState
from ep.checks.on_rank.verifier import WrongResult
from ep.contract.dispatched import Dispatched
from ep.ranks import phase
from ep.verify import oracle
from ep.verify.compare import Mismatch, require_close, require_form
from ep.verify.inputs import expert_gains
from ep.verify.round_trip import RoundTrip

_OWN_ROUNDINGS = 3  # the stand-in layer's: a row, its gradient and their product
_GRADIENT_SEED = 9  # keeps the gradient's random numbers apart from the inputs'
_RESULT = "combine"

# The layer's result under _RESULT, and the gradient of each input under that input's name.
_Outputs = dict[str, torch.Tensor | None]


def compare_with_dense_layer(executor: Executor) -> None:
    """A round with `hold` is an earlier layer: its backward pass follows that of the next round without one."""
    executor.open()
    held: list[_Layer] = []
    for number, round_ in enumerate(executor.case.rounds):
        for repeat in range(round_.repeats):
            held.append(_Layer(executor, executor.prepare(Trip(number, repeat))))
            held[-1].forward()
            while held and not round_.hold:
                held.pop().backward_and_compare()
    while held:
        held.pop().backward_and_compare()


def _inputs(round_trip: RoundTrip) -> dict[str, torch.Tensor]:
    """Those that get a gradient."""
    inputs = {"x": round_trip.x, "topk_weights": round_trip.topk_weights.nan_to_num()}
    if round_trip.bias is not None:
        inputs["bias"] = round_trip.bias
    return inputs


class _Layer:
    """One trip as a layer of a model: dispatch, differentiable stand-in experts, and combine."""

    def __init__(self, executor: Executor, state: TripState) -> None:
        self._executor, self._state = executor, state
        round_, round_trip, config, device = state.round, state.round_trip, executor.config, executor.group.device
        self._leaves = {
            name: tensor.requires_grad_(name != round_.frozen) for name, tensor in _inputs(round_trip).items()
        }
        # A copy to the device waits for it, so these go there before the first call. The id -1 picks the row of zeros.
        gains = expert_gains(config.num_experts, config.hidden, torch.float32)[list(round_trip.held)]
        self._gains = torch.cat([gains, gains.new_zeros(1, config.hidden)]).to(device)
        rng = np.random.default_rng((round_.seed, state.trip.repeat, executor.group.rank, _GRADIENT_SEED))
        drawn = torch.from_numpy(rng.standard_normal(round_trip.x.shape, np.float32))
        self._out_grad = as_gradient(drawn.to(config.dtype).to(device), round_.gradient)
        self._checkpointed = Checkpointed(round_.checkpoint, early_stop=executor.limits.live_results is None)

    def forward(self) -> None:
        self._out = self._checkpointed(self._through_backend, *self._leaves.values())
        if not self._out.requires_grad:
            others = {"none": "x and the weights do", "x": "the weights do", "topk_weights": "x does"}
            raise Mismatch(
                f"combine, rank {self._executor.group.rank}: the result does not require a gradient,"
                f" though {others[self._state.round.frozen]}"
            )

    def _through_backend(
        self, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        state, round_trip, buffer = self._state, self._state.round_trip, self._executor.open()
        dispatch_options = {} if state.round.exact or round_trip.config.mode == "latency" else {"exact": False}
        combine_options = {} if bias is None else {"bias": bias}

        phase(f"dispatch ({state.trip})")
        raw = buffer.instance.dispatch(x, round_trip.topk_ids, weights, **dispatch_options)
        dispatched = buffer.to_contract(raw)
        round_trip.check_form(dispatched)
        y = buffer.from_contract(self._experts(dispatched), raw)
        if state.round.gradient == "rows-sum":
            self._dispatched = dispatched

        phase(f"combine ({state.trip})")
        out: torch.Tensor = buffer.instance.combine(y, dispatched.handle, **combine_options)
        return out

    def _experts(self, dispatched: Dispatched) -> torch.Tensor:
        round_, round_trip, config = self._state.round, self._state.round_trip, self._executor.config
        ids = round_trip.ids_of(dispatched)
        used = ids >= 0
        factors = self._gains[ids.clamp(-1, len(round_trip.held) - 1)]
        if self._executor.limits.who_weights(config) != "combine":
            assert dispatched.topk_weights is not None
            weights = with_strided_gradient(dispatched.topk_weights, round_.gradient)
            factors = factors * weights.where(used, 0)[:, :, None]
        is_live = used.any(dim=-1, keepdim=True)
        rows = with_strided_gradient(dispatched.rows, round_.gradient).where(is_live, 0).float()
        y = rows * factors.sum(dim=-2)
        if round_.checkpoint == "selective":  # a matrix product, for the checkpoint to save
            y = y @ torch.eye(config.hidden, device=y.device)
        y = y.to(config.dtype)
        if config.recv_layout.batch_per_expert:
            y = y.where(is_live, torch.nan)  # a dead row must reach neither the result nor a gradient
        return y

    def backward_and_compare(self) -> None:
        executor, state = self._executor, self._state
        phase(f"backward ({state.trip})")
        if state.round.gradient == "rows-sum":
            self._dispatched.rows.backward(self._gradient_of_rows_sum())
        else:
            self._out.backward(self._out_grad)
        executor.synchronize()
        try:
            self._checkpointed.require_same_operators(executor.group.rank)
            if state.round.gradient == "rows-sum":
                _compare_with_row_counts(state.round_trip, self._leaves["x"].grad)
            else:
                gradients = {name: leaf.grad for name, leaf in self._leaves.items() if leaf.requires_grad}
                _compare(executor, state.round_trip, {_RESULT: self._out.detach()} | gradients, self._out_grad)
        except Mismatch as mismatch:
            wrong = WrongResult(position=state.position, message=f"{mismatch} [{state.trip}]")
            executor.verifier.wrong_results.append(wrong)

    def _gradient_of_rows_sum(self) -> torch.Tensor:
        """Ones, expanded from one element or, if there is padding to leave out, from one for each row."""
        rows = self._dispatched.rows
        is_live = (self._state.round_trip.ids_of(self._dispatched) >= 0).any(dim=-1, keepdim=True)
        ones = rows.new_ones(()) if is_live.all() else is_live.to(rows.dtype)
        return ones.expand_as(rows)


def _compare_with_row_counts(round_trip: RoundTrip, x_grad: torch.Tensor | None) -> None:
    """The gradient of the sum of all dispatched rows is, in every column of a token, the number of its rows."""
    inputs, x = round_trip.inputs, round_trip.x
    tokens = np.concatenate([oracle.arrivals(inputs, rank).token for rank in range(len(inputs.starts) - 1)])
    counts = np.bincount(tokens[tokens >= 0], minlength=len(inputs.ids))[round_trip.span]
    wanted = torch.from_numpy(counts).double()[:, None].expand(x.shape)
    at = f"the gradient of x, rank {round_trip.rank}"
    values = require_form(at, x_grad, x.shape, [x.dtype], x.device).cpu()
    require_close(partial(_name_token, at), values, wanted, torch.zeros_like(wanted))


def _dense(round_trip: RoundTrip, out_grad: torch.Tensor, *, absolute: bool) -> dict[str, torch.Tensor]:
    """The layer's result and gradients. On absolute values, these are the sizes that rounding errors scale with."""

    def in_float64(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().cpu().double()
        return tensor.abs() if absolute else tensor

    config, ids = round_trip.config, round_trip.topk_ids.cpu()
    gains = in_float64(expert_gains(config.num_experts, config.hidden, torch.float32)[ids] * (ids >= 0)[:, :, None])
    leaves = {name: in_float64(tensor).requires_grad_() for name, tensor in _inputs(round_trip).items()}
    out = (leaves["x"][:, None, :] * gains * leaves["topk_weights"][:, :, None]).sum(dim=1)
    if "bias" in leaves:
        out = out + leaves["bias"]
    gradients = torch.autograd.grad(out, list(leaves.values()), in_float64(out_grad))
    return {_RESULT: out.detach()} | dict(zip(leaves, gradients, strict=True))


def _compare(executor: Executor, round_trip: RoundTrip, got: _Outputs, out_grad: torch.Tensor) -> None:
    config, group = executor.config, executor.group
    precision = torch.finfo(config.dtype)
    steps = executor.limits.roundings(config) + _OWN_ROUNDINGS
    if executor.nodes > 1:
        steps += 1
    relative_bound = steps * precision.eps / 2 + (config.hidden + 2 * config.top_k) * 2.0**-24
    # In FP16 a small product falls among the subnormals, and its error is then multiplied again.
    absolute_bound = 16 * steps * (config.hidden + config.top_k) * precision.tiny * precision.eps

    wanted = _dense(round_trip, out_grad, absolute=False)
    sizes = _dense(round_trip, out_grad, absolute=True)
    for name, tensor in got.items():
        what = name if name == _RESULT else f"the gradient of {name}"
        at = f"{what}, rank {group.rank}"
        dtype = torch.float32 if name == "topk_weights" else config.dtype
        values = require_form(at, tensor, wanted[name].shape, [dtype], group.device).cpu()
        bound = sizes[name] * relative_bound + absolute_bound * (sizes[name] > 0)
        require_close(partial(_name_token, at), values, wanted[name], bound)


def _name_token(at: str, token: int) -> str:
    return f"{at}, token {token}"
