// Gives each collective its group and sequence number, which torch's own events lack.
//
// Every collective, DDP's included, passes through a `c10d::` operator that has the group among its
// inputs. What is learnt there goes into torch's thread-local debug info, which a backend carries
// to the thread that does the work. So the `gloo:` range gets the same group and number as its
// call.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <optional>
#include <typeinfo>

#include "core/hash.h"
#include "torch/host.h"
#include "torch/inputs.h"

namespace c10d {
// The real header would double the time that the shim takes to compile. These two are weak because
// torch can be built without them. Groups and backends both derive from CustomClassHolder alone.
class __attribute__((visibility("default"))) ProcessGroup {
 public:
  [[gnu::weak]] const std::string& getGroupName() const;
  [[gnu::weak]] c10::intrusive_ptr<torch::CustomClassHolder> getBackend(c10::DeviceType);
};
}  // namespace c10d

namespace tapeline {

class CollectiveScope {
 public:
  static bool is_call(std::string_view name) { return name.starts_with("c10d::"); }

  // For every range. The scope must last as long as the range does.
  void open(const at::RecordFunction& function, TorchEvent& event) {
    if (is_call(function.name())) guard_.emplace(slot(), identify(function));
    const Identity* identity = identity_of(function);
    if (!identity) return;
    event.key = mix(event.key, identity->args);
    event.link = identity->number;
    event.flags &= ~kHasLink;
  }

  // Empty for what is no part of a collective.
  static std::string_view args_of(const at::RecordFunction& function) {
    const Identity* identity = identity_of(function);
    return identity ? std::string_view(identity->args) : "";
  }

 private:
  struct Identity : c10::DebugInfoBase {
    std::string args;
    uint32_t number = 0;  // from 1; 0 when it is not known
  };
  using Counter = uint64_t (*)(void* backend);

  // gloo counts sends and receives too, and those differ from rank to rank.
  struct Series {
    uint64_t counted = 0, between_peers = 0;
    bool last_was_between_peers = false;
  };

  // A slot that torch leaves alone, and that every version has.
  static c10::DebugInfoKind slot() { return c10::DebugInfoKind::TEST_INFO_2; }

  static const Identity* identity_of(const at::RecordFunction& function) {
    if (function.scope() != at::RecordScope::USER_SCOPE && !is_call(function.name()))
      return nullptr;
    return dynamic_cast<const Identity*>(c10::ThreadLocalDebugInfo::get(slot()));
  }

  static std::shared_ptr<Identity> identify(const at::RecordFunction& function) {
    auto identity = std::make_shared<Identity>();
    Payload payload;
    const auto inputs = function.inputs();
    for (const c10::IValue& input : inputs) {
      if (!input.isObject()) {
        payload.take(input);
        continue;
      }
      if (!&c10d::ProcessGroup::getGroupName || !&c10d::ProcessGroup::getBackend) break;
      try {
        if (!input.type()->str().ends_with("c10d.ProcessGroup")) break;
        const auto holder = input.toObjectRef().getSlot(0).toCapsule();
        auto& group = *reinterpret_cast<c10d::ProcessGroup*>(holder.get());
        const std::string& name = group.getGroupName();
        identity->args = "{\"group\":" + json_string(name) +
                         ",\"device\":" + json_string(c10::DeviceTypeName(payload.device, true)) +
                         ",\"bytes\":" + std::to_string(payload.bytes) +
                         parties_of(function.name(), inputs.slice(&input - inputs.begin() + 1)) +
                         '}';
        identity->number = next_number(function.name(), *group.getBackend(payload.device));
      } catch (const std::exception&) {
        // A group with no backend for this device. The reader matches such calls by their times.
      }
      break;
    }
    return identity;
  }

  // From the inputs that follow the group. A peer or a root has its rank within the group.
  static std::string parties_of(std::string_view call, c10::ArrayRef<const c10::IValue> rest) {
    const auto stated = [&](const char* key, size_t index) {
      if (index >= rest.size() || !rest[index].isInt()) return std::string();
      return ",\"" + std::string(key) + "\":" + std::to_string(rest[index].toInt());
    };
    call.remove_prefix(call.find("::") + 2);
    if (call == "send" || call == "recv_") return stated("peer", 0) + stated("tag", 1);
    if (call == "recv_any_source_") return stated("tag", 0);
    if (call == "reduce_") return stated("root", 1);
    const bool has_root = call == "broadcast_" || call == "gather_" || call == "scatter_";
    return has_root ? stated("root", 0) : "";
  }

  // The last tensors before the group are those that this rank puts in.
  struct Payload {
    c10::DeviceType device = c10::DeviceType::CPU;
    int64_t bytes = 0;

    void take(const c10::IValue& input) {
      if (const int64_t found = bytes_in(input)) bytes = found;
    }
    int64_t bytes_in(const c10::IValue& input) {
      int64_t total = 0;
      if (input.isList()) {
        for (const c10::IValue& item : input.toListRef()) total += bytes_in(item);
      } else if (input.isTensor() && input.toTensor().defined()) {
        const c10::TensorImpl& tensor = *input.toTensor().unsafeGetTensorImpl();
        device = tensor.device_type();
        total = tensor.dtype().itemsize();
        for (const int64_t size : StoredSizes::of(tensor)) total *= size;
      }
      return total;
    }
  };

  static uint32_t next_number(std::string_view call, torch::CustomClassHolder& backend) {
    // Never destroyed: a collective may run while the process exits.
    static auto& mutex = *new std::mutex;
    static auto& counters = *new std::map<const std::type_info*, Counter>;
    static auto& all_series = *new std::map<const void*, Series>;
    const std::lock_guard lock(mutex);
    const auto [entry, is_new] = counters.try_emplace(&typeid(backend));
    if (is_new) entry->second = counter_of(typeid(backend));
    if (!entry->second) return 0;

    const uint64_t counted = entry->second(dynamic_cast<void*>(&backend));
    Series& series = all_series[&backend];
    if (counted < series.counted) series = {};  // a new group, at the address of an old one
    if (series.last_was_between_peers) series.between_peers += counted - series.counted;
    series.counted = counted;
    series.last_was_between_peers = call.starts_with("c10d::send") ||
                                    call.starts_with("c10d::recv") ||
                                    call.starts_with("c10d::monitored_barrier");
    return series.last_was_between_peers ? 0 : counted - series.between_peers + 1;
  }

  // The backend's own getSequenceNumberForGroup(), from the library that defines its class.
  static Counter counter_of(const std::type_info& type) {
    const std::string name = type.name();  // as in N4c10d16ProcessGroupGlooE
    Dl_info place;
    if (!name.starts_with('N') || !dladdr(&type, &place)) return nullptr;
    void* library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    const std::string symbol =
        "_Z" + name.substr(0, name.size() - 1) + "25getSequenceNumberForGroupEv";
    return library ? reinterpret_cast<Counter>(dlsym(library, symbol.c_str())) : nullptr;
  }

  std::optional<c10::DebugInfoGuard> guard_;
};

}  // namespace tapeline
