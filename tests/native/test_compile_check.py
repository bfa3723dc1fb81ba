"""The compile check must reach every tile, and be able to fail. It compiles, so it has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = """
import compile_kernels
from triton.backends.compiler import GPUTarget
from ep.checks.faults.mutation import Edit, _changed_kernels
from ep.kernels.launch import Variant

def compiled(name, old, new):
    kernel = _changed_kernels(name, Edit("signal", old, new)).meet_kernel
    return Variant(kernel, None, 4, None, RANKS=8, PDL=False).compile(GPUTarget("cuda", 90, 32)).asm["ptx"]

right = compiled("Unchanged", "count = tl.load", "count = tl.load")
for name, ptx in [
    ("Unchanged", right),
    ("NoBarrier", compiled("NoBarrier", r"tl.debug_barrier\\(\\)", "pass")),
    ("OneGpu", right.replace("release.sys", "release.gpu")),
    ("Relaxed", compiled("Relaxed", "store_release.flags", "store_relaxed(flags")),
    ("RemoteAtomic", compiled("RemoteAtomic", "flags = .*", r"\\g<0>; tl.atomic_add(flags, 1, scope='gpu')")),
    ("SysAtomic", compiled("SysAtomic", "present = .*", r"\\g<0>; tl.atomic_add(node.own, 1, scope='sys')")),
]:
    print(name, *compile_kernels.signal_faults("ep_combine_meet", ptx), *compile_kernels.atomic_faults(ptx))

for name, new in [("Waits", "await_earlier(PDL)"), ("StartsEarly", "pass")]:
    kernel = _changed_kernels(name, Edit("ep_combine_meet", r"await_earlier\\(PDL\\)", new)).meet_kernel
    ptx = Variant(kernel, None, 4, None, RANKS=8, PDL=True).compile(GPUTarget("cuda", 90, 32)).asm["ptx"]
    print(name, *compile_kernels.overlap_faults(ptx))
"""
UNUSED_TILES = """
import compile_kernels
from ep.backends.native import tiles

class Noting(dict):
    def __getitem__(self, key):
        unused.discard(key)
        return super().__getitem__(key)

unused, tiles.TILES = set(tiles.TILES), Noting(tiles.TILES)
compile_kernels.variants(90)
print(sorted(unused))
"""
CACHE_KEYS = """
import compile_kernels as c

config, machine = c.Config(num_experts=8, top_k=2, hidden=64, max_tokens=4), c.Machine(sms=132)
geometry = c.Geometry(config, 2, 2, 0, machine)
kernels = c.KernelSet(config, geometry, machine, None)
chosen = {{name: getattr(kernels, name)(geometry.dispatch_kind, False, 4, True) for name in {order}}}
print(sorted((name, choice.kernel.kernel.cache_key) for name, choice in chosen.items()))
"""


def printed_by(script):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "ci")])}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_check_reaches_every_tile():
    assert printed_by(UNUSED_TILES) == ["[]"]


def test_a_missing_barrier_a_narrow_scope_a_relaxed_flag_an_atomic_and_an_early_start_are_found():
    unchanged, no_barrier, one_gpu, relaxed, remote, shared, waits, starts_early = printed_by(SCRIPT)
    assert unchanged == "Unchanged"
    assert "no barrier lies between" in no_barrier
    assert "not at system scope" in one_gpu
    assert "0 flags are released, wanted 1" in relaxed
    assert "an atomic that a peer may take part in" in remote
    assert "an atomic that a peer may take part in" in shared
    assert waits == "Waits"
    assert "does not begin by waiting" in starts_early


def test_a_kernel_has_one_cache_key_whichever_is_called_first():
    first, second = (CACHE_KEYS.format(order=order) for order in (["scatter", "direct"], ["direct", "scatter"]))
    assert printed_by(first) == printed_by(second)
