// Logs backward nodes, blocks of memory and operators on every thread, as arrays of integers.
// library.py is its only caller. It is never unloaded, because tensors outlive a profile and keep
// its deleter.

#include <ATen/Parallel.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <string_view>
#include <unordered_map>

namespace {
namespace profiler = torch::profiler::impl;
using Words = std::vector<int64_t>;

// library.py has the fields of each.
enum Channel { kThreads, kNodes, kOps, kBlocks, kSignatures, kDeviceEvents, kChannels };
constexpr int64_t kUnknown = -1, kHost = -1;

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Log {
  std::mutex mutex;
  Words events[kChannels], taken[kChannels];
  // The size of each host block that is live.
  std::unordered_map<void*, int64_t> sizes;
  // The system's id of each thread that has logged, by torch's id of it.
  std::unordered_map<uint64_t, int64_t> threads;
  // The number of each signature since the last `nbprof_take`.
  std::unordered_map<std::string, int64_t> signatures;

  void add(Channel channel, std::initializer_list<int64_t> fields) {
    events[channel].insert(events[channel].end(), fields);
  }

  // A signature is stored as its length in bytes, and then its bytes in whole words.
  int64_t number_of(const std::string& signature) {
    auto [entry, is_new] = signatures.try_emplace(signature, signatures.size());
    if (is_new) {
      Words& words = events[kSignatures];
      words.push_back(signature.size());
      size_t start = words.size();
      words.resize(start + (signature.size() + 7) / 8);
      std::memcpy(words.data() + start, signature.data(), signature.size());
    }
    return entry->second;
  }
};

// Never destroyed: tensors are freed while the process exits.
Log& the_log = *new Log;
// Counts the starts, and is 0 while nothing is recorded.
std::atomic<int64_t> session{0};
int64_t sessions = 0, starting_thread = 0;
std::atomic<bool> lost_events{false};

// Changes the log under its lock. A failure, as for want of memory, must not reach torch.
template <typename Change>
void logging(Change&& change) noexcept {
  try {
    std::lock_guard<std::mutex> held(the_log.mutex);
    if (session) change(the_log);
  } catch (...) {
    lost_events = true;
  }
}

// The system's id of this thread, which is announced once in each session. Needs the lock.
int64_t this_thread(Log& log) {
  thread_local int64_t id = 0, announced = 0;
  if (announced != session) {
#ifdef __APPLE__
    pthread_threadid_np(nullptr, reinterpret_cast<uint64_t*>(&id));
#else
    id = syscall(SYS_gettid);
#endif
    log.threads[at::RecordFunction::currentThreadId()] = id;
    log.add(kThreads, {id, (int64_t)(uintptr_t)pthread_self(), now()});
    announced = session;
  }
  return id;
}

// Whether this is one of the threads among which an operator has shared out its work.
bool is_pool_thread() { return at::in_parallel_region() && at::get_thread_num() != 0; }

// Memory

void log_block(Log& log, void* address, int64_t size, int64_t device) {
  int64_t thread = is_pool_thread() ? starting_thread : this_thread(log);
  log.add(kBlocks, {thread, now(), size, (int64_t)(uintptr_t)address & INT64_MAX, device});
}

// torch's host allocator has no state, so its first word, the pointer to its virtual functions, is
// all of it. That word is exchanged for `Watcher`'s. `c10::SetCPUAllocator` would miss an older
// storage that is resized, and would leave new storages pointing at another allocator.
void* torchs_functions = nullptr;
c10::DeleterFnPtr torchs_deleter = nullptr;

void*& functions_of(c10::Allocator* allocator) { return *reinterpret_cast<void**>(allocator); }

struct Watcher final : c10::Allocator {
  static void release(void* address) {
    if (session) {
      logging([&](Log& log) {
        if (auto block = log.sizes.extract(address)) log_block(log, address, -block.mapped(), kHost);
      });
    }
    torchs_deleter(address);
  }

  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr block = reinterpret_cast<c10::Allocator*>(&torchs_functions)->allocate(size);
    if (block.get() && block.compare_exchange_deleter(torchs_deleter, &release)) {
      logging([&](Log& log) {
        log.sizes[block.get()] = size;
        log_block(log, block.get(), size, kHost);
      });
    }
    return block;
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

// Devices' allocators and shared memory report to the profiler of the thread, which autograd's
// threads inherit. This one counts as switched off, so nothing else in torch takes notice of it.
struct Listener final : profiler::ProfilerStateBase {
  Listener() : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled)) {}

  profiler::ActiveProfilerType profilerType() override {
    return profiler::ActiveProfilerType::NONE;
  }

  void reportMemoryUsage(void* address, int64_t size, size_t, size_t, c10::Device device) override {
    int64_t index = device.is_cpu() ? kHost : std::max<int64_t>(device.index(), 0);
    logging([&](Log& log) { log_block(log, address, size, index); });
  }
};

const auto& kProfilerState = c10::DebugInfoKind::PROFILER_STATE;
const std::shared_ptr<Listener>& listener() {
  static const auto& only = *new std::shared_ptr<Listener>(std::make_shared<Listener>());
  return only;
}

// Operators. A signature is the name, a zero byte, and words that library.py turns into arguments.

enum Tag : int64_t { kOther, kInteger, kFloat, kTensor, kTensors, kNumbers };
// As in Kineto.
constexpr size_t kLongestList = 30;

struct Signature {
  std::string bytes;

  void add(c10::IntArrayRef words) {
    bytes.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
  }

  void add_tensor(const at::Tensor& tensor) {
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (!tensor.defined() || tensor.is_nested() || impl->has_symbolic_sizes_strides()) {
      return add({kOther});
    }
    c10::Layout layout = tensor.layout();
    c10::IntArrayRef sizes = tensor.sizes(), strides;
    if (layout == c10::kStrided) strides = tensor.strides();
    bool has_memory = impl->has_storage() && storage_address(*impl);
    add({kTensor, (int64_t)tensor.scalar_type(), (int64_t)tensor.dtype().itemsize(),
         (int64_t)tensor.device().type(), (int64_t)layout, has_memory, (int64_t)sizes.size(),
         (int64_t)strides.size()});
    add(sizes);
    add(strides);
  }

  static const void* storage_address(const c10::TensorImpl& impl) {
    try {
      return impl.storage().data();
    } catch (const c10::Error&) {
      return nullptr;
    }
  }

  // A float counts only in a list, as a scale factor. A learning rate would differ at each step.
  void add_value(const c10::IValue& value, bool in_list = false) {
    if (value.isTensor()) {
      add_tensor(value.toTensor());
    } else if (value.isInt() || value.isBool()) {
      add({kInteger, value.isInt() ? value.toInt() : value.toBool()});
    } else if (value.isDouble() && in_list) {
      int64_t bits;
      double number = value.toDouble();
      std::memcpy(&bits, &number, sizeof(bits));
      add({kFloat, bits});
    } else if (value.isDouble() || value.isComplexDouble()) {
      add({kInteger, 0});
    } else if (value.isTensorList() || is_short_list_of_numbers(value)) {
      auto items = value.toListRef();
      add({value.isTensorList() ? kTensors : kNumbers, (int64_t)items.size()});
      for (const c10::IValue& item : items) add_value(item, true);
    } else {
      add({kOther});
    }
  }

  static bool is_short_list_of_numbers(const c10::IValue& value) {
    return (value.isIntList() || value.isDoubleList() || value.isBoolList()) &&
           value.toListRef().size() <= kLongestList;
  }
};

// Ranges

struct Range : at::ObserverContext {
  int64_t session = 0, start = 0, seq = kUnknown;
  uint64_t forward_thread = 0;
  bool is_node = false;
  // Empty unless it is listed as an operator.
  Signature signature;
};

// With operators, the engine puts a range of this name round a node and its hooks. It then stands
// for the node, as it does in Kineto's events.
constexpr std::string_view kEvaluating = "autograd::engine::evaluate_function: ";
thread_local Range* evaluating = nullptr;
bool with_ops = false;

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& function) {
  if (!session || (with_ops && is_pool_thread())) return nullptr;
  try {
    auto range = std::make_unique<Range>();
    range->session = session;
    if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
      Range* node = evaluating ? std::exchange(evaluating, nullptr) : range.get();
      node->is_node = true;
      node->seq = function.seqNr();
      node->forward_thread = function.forwardThreadId();
    }
    std::string_view name = function.name();
    if (name.substr(0, kEvaluating.size()) == kEvaluating) {
      range->is_node = true;
      evaluating = range.get();
    } else if (with_ops) {
      range->signature.bytes.reserve(256);
      range->signature.bytes.append(name).push_back('\0');
      if (function.scope() == at::RecordScope::FUNCTION) {
        for (const c10::IValue& value : function.inputs()) range->signature.add_value(value);
      }
    }
    range->start = now();
    return range;
  } catch (...) {
    lost_events = true;
    return nullptr;
  }
}

void leave(const at::RecordFunction&, at::ObserverContext* context) {
  auto* range = static_cast<Range*>(context);
  if (!range) return;
  if (evaluating == range) evaluating = nullptr;
  int64_t end = now();
  logging([&](Log& log) {
    if (range->session != session) return;
    int64_t thread = this_thread(log);
    if (range->is_node) {
      auto maker = log.threads.find(range->forward_thread);
      int64_t made_on = maker == log.threads.end() ? kUnknown : maker->second;
      log.add(kNodes, {thread, range->start, end, range->seq, made_on});
    }
    if (const std::string& signature = range->signature.bytes; !signature.empty()) {
      log.add(kOps, {thread, range->start, end, log.number_of(signature)});
    }
  });
}

at::CallbackHandle callback = 0;

// A forked child has only the thread that forked, so no other may hold the lock just then.
const int fork_handlers = pthread_atfork(
    [] { the_log.mutex.lock(); }, [] { the_log.mutex.unlock(); },
    [] {
      session = 0;
      the_log.mutex.unlock();
    });

const char* kept(std::string text) {
  thread_local std::string last;
  return (last = std::move(text)).c_str();
}
}  // namespace

extern "C" {
int64_t nbprof_now() { return now(); }

// Whether host memory comes from torch's own allocator, which is the one that can be watched.
bool nbprof_can_watch() { return c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator(); }

// Makes the calling thread known, so that the nodes that it makes can be traced back to it.
void nbprof_announce() {
  logging([](Log& log) { this_thread(log); });
}

void nbprof_start(bool memory, bool ops) {
  with_ops = ops;
  lost_events = false;
  session = ++sessions;
  logging([](Log& log) { starting_thread = this_thread(log); });
  std::unordered_set<at::RecordScope> scopes{at::RecordScope::BACKWARD_FUNCTION};
  if (ops) scopes.insert(at::RecordScope::FUNCTION);
  callback =
      at::addGlobalCallback(at::RecordFunctionCallback(enter, leave).scopes(scopes).needsInputs(ops));
  if (memory) {
    static Watcher watcher;
    c10::Allocator* allocator = c10::GetDefaultCPUAllocator();
    if (!torchs_functions) {
      torchs_deleter = allocator->raw_deleter();
      torchs_functions = functions_of(allocator);
    }
    functions_of(allocator) = functions_of(&watcher);
  }
}

// Leaves torch as it was found, and drops all that was not taken.
void nbprof_stop() {
  if (torchs_functions) functions_of(c10::GetDefaultCPUAllocator()) = torchs_functions;
  if (callback) at::removeCallback(std::exchange(callback, 0));
  std::lock_guard<std::mutex> held(the_log.mutex);
  session = 0;
  for (int channel = 0; channel < kChannels; ++channel) {
    the_log.events[channel] = Words();
    the_log.taken[channel] = Words();
  }
  the_log.sizes = {};
  the_log.threads = {};
  the_log.signatures = {};
}

// On this thread, starts or stops hearing of devices' blocks and shared memory. It lies on top of
// Kineto's state, so it must be off while Kineto starts or stops.
void nbprof_listen(bool on) {
  bool is_on = c10::ThreadLocalDebugInfo::get(kProfilerState) == listener().get();
  try {
    if (on && !is_on) c10::ThreadLocalDebugInfo::_push(kProfilerState, listener());
    if (is_on && !on) c10::ThreadLocalDebugInfo::_pop(kProfilerState);
  } catch (...) {
    lost_events = true;
  }
}

// Stops Kineto, and logs its events. Their names are signatures with no arguments.
bool nbprof_stop_kineto() {
  try {
    auto result = torch::autograd::profiler::disableProfiler();
    logging([&](Log& log) {
      for (const auto& event : result->events()) {
        int64_t start = event.startNs(), end = start + event.durationNs();
        log.add(kDeviceEvents, {log.number_of(event.name() + '\0'),
                                event.deviceType() != c10::DeviceType::CPU, start, end,
                                (int64_t)event.correlationId(), event.deviceIndex(),
                                event.deviceResourceId()});
      }
    });
    return true;
  } catch (...) {
    return false;
  }
}

// Hands over each channel's events since the last time. They stay valid until the next call.
// Returns false if some were lost.
bool nbprof_take(const int64_t** starts, int64_t* lengths) {
  std::lock_guard<std::mutex> held(the_log.mutex);
  for (int channel = 0; channel < kChannels; ++channel) {
    Words& taken = the_log.taken[channel];
    taken.clear();
    taken.swap(the_log.events[channel]);
    starts[channel] = taken.data();
    lengths[channel] = taken.size();
  }
  the_log.signatures.clear();
  return !lost_events;
}

// How many words wait to be taken.
int64_t nbprof_backlog() {
  int64_t words = 0;
  logging([&](Log& log) {
    for (const Words& events : log.events) words += events.size();
  });
  return words;
}

const char* nbprof_dtype_name(int64_t type) {
  return kept(std::string(c10::getDtypeNames(static_cast<c10::ScalarType>(type)).first));
}

const char* nbprof_device_name(int64_t type) {
  return kept(c10::DeviceTypeName(static_cast<c10::DeviceType>(type), /*lower_case=*/true));
}
}
