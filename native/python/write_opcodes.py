"""Run by the build. Writes the rows of `bytecode.cpp`'s table for the Python that runs it.

The interpreter's headers have the same facts, but in a form that only C can compile.
"""

import dis
import opcode
import sys
from pathlib import Path

# These stand in for another instruction, which is kept elsewhere.
OPAQUE = {"INSTRUMENTED_LINE", "INSTRUMENTED_INSTRUCTION", "ENTER_EXECUTOR"}
ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}

# How far below the top of the stack the callable lies, once the instruction has run.
CALLS = {"CALL": 1, "CALL_KW": 1, "CALL_FUNCTION_EX": 1, "PRECALL": 2}
# How far below the top the operands lie whose types do the work, and how many they are.
OPERATORS = {
    **dict.fromkeys(("BINARY_OP", "COMPARE_OP"), (2, 2)),
    **dict.fromkeys(("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR"), (2, 1)),
    **dict.fromkeys(("BINARY_SLICE", "STORE_SLICE"), (3, 1)),
    **dict.fromkeys(("UNARY_POSITIVE", "UNARY_NEGATIVE", "UNARY_INVERT", "CONTAINS_OP"), (1, 1)),
    **dict.fromkeys(("GET_ITER", "FOR_ITER", "LIST_EXTEND", "UNPACK_SEQUENCE"), (1, 1)),
    **dict.fromkeys(("LOAD_ATTR", "STORE_ATTR"), (1, 1)),
}


def row(number: int) -> str:
    specialized = dis._all_opname[number]
    name = dis.opname[dis._deoptop(number)].removeprefix("INSTRUMENTED_")
    if specialized in OPAQUE or name not in dis.opmap:
        return "{},"
    base, caches = dis.opmap[name], opcode._inline_cache_entries
    fields = {
        "is_known": "true",
        "base": base,
        "caches": caches.get(name, 0) if isinstance(caches, dict) else caches[base],
        "goes_on": str(name not in ENDS | ALWAYS_JUMPS).lower(),
        # END_ASYNC_FOR has a target only for tools that follow branches.
        "jump": (base in dis.hasjrel and name != "END_ASYNC_FOR") * (-1 if "BACK" in name else 1),
        "callable_below": CALLS.get(name, 0),
        "operands_below": OPERATORS.get(name, (0, 0))[0],
        "operands": OPERATORS.get(name, (0, 0))[1],
    }
    return "{" + ", ".join(f".{key} = {value}" for key, value in fields.items()) + f"}},  // {name}"


Path(sys.argv[1]).write_text("".join(row(number) + "\n" for number in range(256)))
