"""The names by which each writer says what an event is."""

import re

from tapeline.events.kinds import FlowKind, Kind
from tapeline.events.traits import DRAWN_OVER_STREAMS, WHOLE_PROFILE

MEMORY_EVENT = "[memory]"
LEGACY_HOST, LEGACY_DEVICE = "CPU functions", "CUDA functions"

# On a device's rows, but not work of the device.
DEVICE_NOTES = (*DRAWN_OVER_STREAMS, "mtia_ccp_events")
TORCH_KINDS: dict[str | None, Kind] = {
    **dict.fromkeys(["cpu_op", "Operator"], Kind.OPERATOR),
    "user_annotation": Kind.USER,
    "python_function": Kind.PYTHON,
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "Runtime", "mtia_runtime"], Kind.RUNTIME),
    **dict.fromkeys(["xpu_runtime", "xpu_driver", "glow_runtime"], Kind.RUNTIME),
    **dict.fromkeys(["privateuse1_runtime", "privateuse1_driver"], Kind.RUNTIME),
    **dict.fromkeys(["kernel", "Kernel"], Kind.KERNEL),
    **dict.fromkeys(["gpu_memcpy", "Memcpy"], Kind.MEMCPY),
    **dict.fromkeys(["gpu_memset", "Memset"], Kind.MEMSET),
    **dict.fromkeys([*DEVICE_NOTES, WHOLE_PROFILE, "overhead"], Kind.OTHER),
}
VIZTRACER_CALLS = ("fee", "FEE")

FLOW_KINDS_BY_CATEGORY: dict[str | None, FlowKind] = {
    **dict.fromkeys(
        ["ac2g", "async", "async_gpu", "async_cpu_to_gpu", "cpu_to_cuda"], FlowKind.LAUNCH
    ),
    **dict.fromkeys(["fwdbwd", "forward_backward"], FlowKind.BACKWARD),
}

# TensorFlow 1 gives each device, and each stream of a GPU, a pid with such a name.
TENSORFLOW_ROW = re.compile(r"/\S{0,200}[cg]pu:\d\S{0,200} (?:Compute|Tensors)", re.IGNORECASE)
TENSORFLOW_STREAM = re.compile(r"gpu:(\d{1,9})/(?:stream:(\d{1,9}|all)|memcpy) ", re.IGNORECASE)

# c10::DeviceType, as memory events number it. To its users, torch calls a HIP device cuda.
DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 14: "meta"}
DEVICE_TYPES |= {15: "hpu", 19: "mtia", 20: "privateuseone"}

# C++'s names for element types. Those of c10's own types need only lower case.
DTYPES = {
    **{"float": "float32", "double": "float64", "c10::Half": "float16", "bool": "bool"},
    **{"signed char": "int8", "unsigned char": "uint8", "short": "int16", "short int": "int16"},
    **{"int": "int32", "long": "int64", "long int": "int64", "long long": "int64"},
    **{"__int64": "int64", "unsigned short": "uint16", "short unsigned int": "uint16"},
    **{"unsigned int": "uint32", "unsigned long": "uint64", "long unsigned int": "uint64"},
    **{"c10::complex<float>": "complex64", "c10::complex<double>": "complex128"},
    "c10::complex<c10::Half>": "complex32",
}
