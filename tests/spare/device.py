"""What `torch.spare` offers, as `torch.cuda` does for its device."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.spare import kernels, memory, queue
from tests.spare.memory import NAME, TOTAL_BYTES, usage


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()
        return self

    def query(self):
        return True

    def synchronize(self):
        pass

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, stream_id=0, device_index=0, device_type=20)

    def wait_stream(self, other):
        pass

    wait_event = wait_stream

    def query(self):
        return True

    def record_event(self):
        return Event().record()


def _of_every_device():
    return {
        "Stream": Stream,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_is_in_bad_fork": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "synchronize": lambda device=None: queue.wait_for_the_device(),
        "manual_seed": queue.generator.manual_seed,
        "manual_seed_all": queue.generator.manual_seed,
        "get_rng_state": lambda device=None: queue.generator.get_state(),
        "set_rng_state": lambda state, device=None: queue.generator.set_state(state),
        "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
    }


def _of_a_gpu():
    return {
        "Event": Event,
        "current_stream": Stream,
        "stream": nullcontext,
        "set_device": lambda device: None,
        "get_device_name": lambda device=None: "Spare",
        "is_bf16_supported": lambda including_emulation=True: True,
        "CUDAGraph": queue.Graph,
        "graph": queue.capturing,
        "is_current_stream_capturing": lambda: queue.now.graph is not None,
        "set_sync_debug_mode": lambda mode: setattr(queue.now, "sync_debug_mode", mode),
        "mem_get_info": lambda device=None: (TOTAL_BYTES - usage.now, TOTAL_BYTES),
        "set_per_process_memory_fraction": lambda part: setattr(usage, "cap", part * TOTAL_BYTES),
        "memory_allocated": lambda device=None: usage.now,
        "memory_reserved": lambda device=None: usage.now,
        "max_memory_allocated": lambda device=None: usage.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(usage, "peak", usage.now),
    }


def register(like_a_laptop):
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers knows none for this device
    functions = _of_every_device() | ({} if like_a_laptop else _of_a_gpu())
    _setup_privateuseone_for_python_backend(NAME, SimpleNamespace(**functions))
    kernels.register(has_float64=not like_a_laptop)
    memory.teach_torch_its_storage()
    dist.Backend.default_device_backend_map[NAME] = "gloo"
    dist.Backend.backend_capability["gloo"].append(NAME)
