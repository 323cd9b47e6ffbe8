#include "python/handover.h"

#include <array>
#include <optional>

#include "python/stacks.h"

namespace tapeline {
namespace {

// A lane's generation in the top half, so that what an earlier recording left is ignored.
struct alignas(64) Post {
  std::atomic<uint64_t> generation_and_stack{0};
};
std::array<Post, 1024> posts;  // by the lane's number
std::atomic<uint32_t> lanes_that_post{0};

}  // namespace

void post_stack(const Lane& lane, Id stack) {
  uint32_t count = lanes_that_post.load(std::memory_order_relaxed);
  while (count <= lane.number()) {
    if (lanes_that_post.compare_exchange_weak(count, lane.number() + 1)) break;
  }
  if (lane.number() >= posts.size()) return;
  posts[lane.number()].generation_and_stack.store(lane.generation() << 32 | stack,
                                                  std::memory_order_relaxed);
}

void withdraw_stack(const Lane& lane) {
  if (lane.number() >= posts.size()) return;
  posts[lane.number()].generation_and_stack.store(0, std::memory_order_relaxed);
}

Id stack_lent_to_pool(const Lane& lane) {
  const uint32_t count = lanes_that_post.load(std::memory_order_relaxed);
  if (count > posts.size()) return 0;
  std::optional<Id> only;
  for (const Post& post : std::span(posts).first(count)) {
    const uint64_t posted = post.generation_and_stack.load(std::memory_order_relaxed);
    if (posted >> 32 != static_cast<uint32_t>(lane.generation())) continue;
    if (only && *only != static_cast<Id>(posted)) return 0;
    only = static_cast<Id>(posted);
  }
  return only.value_or(0);
}

Id borrow_stack(Lane& lane, const Shim& shim, const TorchEvent& event) {
  const OpenSpan* top = lane.top();
  if (top && top->token) return top->stack;
  lane.handover.is_in_pool = shim.is_in_parallel_region();
  if (lane.handover.is_in_pool) return stack_lent_to_pool(lane);

  const ScriptCaller caller = shim.script_caller(event.token);
  // With no caller, the interpreter still knows the lines.
  const bool is_in_script = caller.stack || (top && top->flags & kRunsScript);
  if (!is_in_script || event.flags & kRunsScript) return caller.stack;
  const Id module = name_submodule(lane, caller.module, caller.forked_path);
  ScriptPosition position = shim.script_position();
  if (!caller.knows_layers) position.module_path = {};
  return extend_stack(lane, caller.stack, module, position);
}

}  // namespace tapeline
