"""Which kernels move data between ranks, of libraries other than NCCL.

Only a kernel's own name counts. Its namespace, template arguments and parameters may have any word.
"""

import re

_ANONYMOUS = re.compile(r"\(anonymous namespace\)|<unnamed>")
# Each is searched for in a name like `deep_ep::intranode::dispatch`, in `snake_case`.
_COMMUNICATES = re.compile(
    r"""(\b|_)(all_?reduce|all_?gather|all_?to_?all|reduce_?scatter|a2_?a)\w*\Z
    | \bcross_device_reduce\w*\Z  # vLLM, SGLang and AITER
    | \b(deep_ep|dpsk::ep)::.*(dispatch|combine|notify|barrier|send|recv|fetch)\w*\Z
    | \bep_(dispatch|combine)_int(ra|er)_node\w*\Z  # MoRI
    | \bc10d::(symmetric_memory|intra_node_comm|nvshmem_extension)::
    | \bmultimem_\w*\Z
    | \b(nv|roc)shmem\w*\Z | _on_stream_kernel\w*\Z
    | \bmscclpp:: | \bmsccl_kernel\w*\Z
    | \bk?userbuffers_\w*\Z  # Transformer Engine""",
    re.VERBOSE,
)
_COMPUTES = re.compile(
    r"""triton_  # Inductor names a kernel after the operators near it too
    | .*(gemm|matmul)  # fused with a product
    | .*(block|warp)_all  # among one device's threads
    | .*(layout|epilogue|prepare|sanitize|metadata|(\b|_)init)  # before or after the transfer""",
    re.VERBOSE,
)


def function_of(kernel: str) -> str:
    """As in `dispatch`."""
    return _qualified(kernel).rpartition("::")[2]


def communicates(kernel: str) -> bool:
    name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", _qualified(kernel)).lower()
    return bool(_COMMUNICATES.search(name)) and not _COMPUTES.match(name.rpartition("::")[2])


def _qualified(kernel: str) -> str:
    # No real name is this long before its arguments, and the patterns are slow on one that is.
    before_arguments = re.split(r"[<(]", _ANONYMOUS.sub("", kernel[:400]), maxsplit=1)[0]
    return before_arguments.strip().rpartition(" ")[2]
