#include "python/bytecode.h"

#include <opcode.h>

#include <span>
#include <vector>

#include "core/os.h"
#include "python/codes.h"
#include "python/lifetimes.h"

namespace tapeline {
namespace {

// `write_opcodes.py` says what the fields mean.
struct Opcode {
  bool is_known;
  uint8_t base, caches;
  bool goes_on;
  int8_t jump;
  uint8_t callable_below, operands_below, operands;
};
constexpr Opcode kOpcodes[256] = {
#if TAPELINE_KNOWS_FRAMES
#include "opcodes.inc"
#endif
};

struct Unit {
  uint8_t opcode, argument;
};

struct Position {
  size_t index;
  int depth;
};

struct Depths {
  int before, after;
};

// Only an exception leads to a handler, and its table states the depth there.
std::vector<Position> handlers_in(std::string_view table) {
  const auto next = [&] {
    uint32_t value = 0;
    for (bool more = true; more && !table.empty(); table.remove_prefix(1)) {
      value = value << 6 | (table.front() & 63);
      more = table.front() & 64;
    }
    return value;
  };
  std::vector<Position> handlers;
  while (!table.empty()) {
    [[maybe_unused]] const uint32_t start = next(), length = next();
    const uint32_t target = next(), depth = next(), pushes_offset = depth & 1;
    handlers.push_back({target, static_cast<int>((depth >> 1) + pushes_offset + 1)});
  }
  return handlers;
}

int effect_of(const Opcode& opcode, uint32_t argument, bool jumps) {
  // Before 3.13 this leaves out the value that first resumes a generator.
  if (opcode.base == RETURN_GENERATOR) return 1;
  return PyCompile_OpcodeStackEffectWithJump(opcode.base, argument, jumps);
}

std::optional<Depths> depths_at(size_t wanted, std::span<const Unit> units, int deepest,
                                std::vector<Position> pending) {
  std::vector<bool> is_seen(units.size());
  pending.push_back({0, 0});
  while (!pending.empty()) {
    auto [index, depth] = pending.back();
    pending.pop_back();
    for (uint32_t argument = 0; index < units.size() && !is_seen[index];) {
      is_seen[index] = true;
      const Opcode& opcode = kOpcodes[units[index].opcode];
      argument = (argument << 8 | units[index].argument) & 0xffffff;
      const int effect = opcode.is_known ? effect_of(opcode, argument, false) : 0;
      if (!opcode.is_known || effect == PY_INVALID_STACK_EFFECT || depth < 0 || depth > deepest) {
        return std::nullopt;
      }
      if (index == wanted) return Depths{depth, depth + effect};
      index += 1 + opcode.caches;
      if (opcode.jump) {
        pending.push_back(
            {index + opcode.jump * int64_t{argument}, depth + effect_of(opcode, argument, true)});
      }
      if (!opcode.goes_on) break;
      depth += effect;
      if (opcode.base != EXTENDED_ARG) argument = 0;
    }
  }
  return std::nullopt;
}

std::optional<Operands> find_operands(const PyCodeObject* code, const void* instruction) {
  constexpr ptrdiff_t kMostUnits = 1 << 18;
  Unit current;
  if (!os::read_memory(&current, instruction, sizeof current)) return std::nullopt;
  const Opcode& opcode = kOpcodes[current.opcode];
  if (opcode.is_known && !opcode.callable_below && !opcode.operands) return Operands{};

  PyCodeObject copy;
  if (!copy_code(copy, code, os::read_memory)) return std::nullopt;
  const auto* first = reinterpret_cast<const Unit*>(code->co_code_adaptive);
  const ptrdiff_t index = static_cast<const Unit*>(instruction) - first,
                  size = copy.ob_base.ob_size;
  if (index < 0 || index >= size || size > kMostUnits) return std::nullopt;
  std::vector<Unit> units(size);
  const auto table = copy_bytes(copy.co_exceptiontable, os::read_memory);
  if (!table || !os::read_memory(units.data(), first, size * sizeof(Unit))) return std::nullopt;

  const auto depths = depths_at(index, units, copy.co_stacksize, handlers_in(*table));
  if (!depths) return std::nullopt;
  const bool is_call = opcode.callable_below;
  const int depth =
      is_call ? depths->after - opcode.callable_below : depths->before - opcode.operands_below;
  if (depth < 0) return std::nullopt;
  const uint32_t count = is_call ? std::min(2U + current.argument, kMostOperands) : opcode.operands;
  return Operands{is_call, count, static_cast<uint32_t>(copy.co_nlocalsplus + depth)};
}

}  // namespace

std::optional<Operands> operands_at(Lane& lane, const PyCodeObject* code, const void* instruction) {
  constexpr Id kUnknown = ~Id{0};
  const uint64_t key = key_of(Key::kOperands, identity(code), instruction);
  Id packed = lane.find(key);
  if (!packed) {
    const auto found = find_operands(code, instruction);
    packed = found ? (Id{found->first} << 4 | found->count << 1 | found->is_call) + 1 : kUnknown;
    lane.remember(key, packed);
  }
  if (packed-- == kUnknown) return std::nullopt;
  return Operands{bool(packed & 1), packed >> 1 & 7, packed >> 4};
}

}  // namespace tapeline
