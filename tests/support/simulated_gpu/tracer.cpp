// Takes CUPTI's place inside Kineto. What Python reports here goes through Kineto's own processing
// and torch's own event tree, and comes out as their real objects.

#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <kineto/libkineto.h>
#include <kineto/output_base.h>

#include <pthread.h>

#include <map>
#include <mutex>

namespace {
using namespace libkineto;

struct Record {
  ActivityType type;
  std::string name;
  int64_t start, end;
  int correlation, device, resource;
  uint64_t op;
};

std::mutex mutex;
std::vector<Record> records;
bool collecting = false;
// Set, launches and blocks are reported as Intel's tracer and allocator report them.
bool as_xpu = false;
void (*wait_for_device)() = nullptr;
// The system's id for the handle of each thread that torch's profiler has met. As in Kineto, the
// first thread to be met with a handle keeps it.
std::map<int32_t, int32_t> met_threads;
thread_local std::vector<uint64_t> open_ops;
thread_local std::shared_ptr<c10::ThreadLocalDebugInfo> hidden_state;
thread_local bool is_hidden = false, hidden_recording = false;

// CUPTI names a thread by the low 32 bits of its pthread handle.
int32_t handle() { return static_cast<int32_t>(pthread_self()); }

void meet_thread() {
  std::lock_guard<std::mutex> held(mutex);
  met_threads.emplace(handle(), systemThreadId());
}

int32_t translated(int32_t thread) {
  std::lock_guard<std::mutex> held(mutex);
  auto found = met_threads.find(thread);
  return found == met_threads.end() ? thread : found->second;
}

void keep(Record record) {
  std::lock_guard<std::mutex> held(mutex);
  record.op = open_ops.empty() ? 0 : open_ops.back();
  if (collecting) records.push_back(std::move(record));
}

class Session : public IActivityProfilerSession {
 public:
  void start() override { collect(true); }
  void stop() override { collect(false); }
  void pushCorrelationId(uint64_t id) override {
    meet_thread();
    open_ops.push_back(id);
  }
  void popCorrelationId() override {
    if (!open_ops.empty()) open_ops.pop_back();
  }

  void processTrace(ActivityLogger&) override {}
  void processTrace(ActivityLogger& logger, getLinkedActivityCallback find_op, int64_t opened,
                    int64_t closed) override {
    static TraceSpan span(0, 0, "simulated");
    for (const Record& record : records) {
      // As Kineto does with CUPTI's records, which is why a kernel must end before the stop.
      if (record.start < opened || record.end > closed) continue;
      buffer_->emplace_activity(span, record.type, record.name);
      GenericTraceActivity& activity = *buffer_->activities.back();
      activity.startTime = record.start;
      activity.endTime = record.end;
      activity.device = record.device;
      bool is_cuda_call = record.type == ActivityType::CUDA_RUNTIME;
      bool is_call = is_cuda_call || record.type == ActivityType::XPU_RUNTIME;
      activity.resource = is_cuda_call ? translated(record.resource) : record.resource;
      if (record.type != ActivityType::OVERHEAD) {
        activity.id = activity.flow.id = record.correlation;
        activity.flow.type = kLinkAsyncCpuGpu;
        activity.flow.start = is_call;
        activity.linked = record.op ? find_op(record.op) : nullptr;
      }
      activity.log(logger);
    }
  }

  std::unique_ptr<CpuTraceBuffer> getTraceBuffer() override { return std::move(buffer_); }
  std::unique_ptr<DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<ResourceInfo> getResourceInfos() override { return {}; }
  std::vector<std::string> errors() override { return {}; }

 private:
  static void collect(bool on) {
    std::lock_guard<std::mutex> held(mutex);
    if (on) records.clear();
    collecting = on;
  }

  std::unique_ptr<CpuTraceBuffer> buffer_ = std::make_unique<CpuTraceBuffer>();
};

class Tracer : public IActivityProfiler {
  using Types = std::set<ActivityType>;
  using Made = std::unique_ptr<IActivityProfilerSession>;

 public:
  const std::string& name() const override { return name_; }
  const Types& availableActivities() const override { return types_; }
  Made configure(const Types&, const Config&) override { return std::make_unique<Session>(); }
  Made configure(int64_t, int64_t, const Types&, const Config&) override {
    return std::make_unique<Session>();
  }

 private:
  std::string name_ = "simulated";
  Types types_{ActivityType::CUDA_RUNTIME};
};

// One device with one stream. torch's guard for Python backends takes the GIL, which autograd's
// device thread cannot always do.
template <c10::DeviceType kType>
class Guard : public c10::impl::NoOpDeviceGuardImpl<kType> {
 public:
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  // What torch.accelerator.synchronize comes to.
  void synchronizeDevice(c10::DeviceIndex) const override {
    TORCH_CHECK(wait_for_device, "Backend doesn't support synchronizing all streams on device.");
    wait_for_device();
  }

 private:
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, {kType, 0}); }
};

// Gives the memory of the device's tensors, which must not pass for the host's.
struct HiddenAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!is_hidden) return c10::GetDefaultCPUAllocator()->allocate(size);
    void* data = c10::alloc_cpu(size);
    return {data, data, c10::free_cpu, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} hidden_allocator;
int hidden_threads = 0;
}  // namespace

extern "C" {
void install() {
  c10::impl::DeviceGuardImplRegistrar(c10::kPrivateUse1, new Guard<c10::kPrivateUse1>());
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard<c10::kCUDA>());
  c10::impl::DeviceGuardImplRegistrar(c10::kXPU, new Guard<c10::kXPU>());
  c10::impl::DeviceGuardImplRegistrar(c10::kMPS, new Guard<c10::kMPS>());
  api().registerProfilerFactory([] { return std::make_unique<Tracer>(); });
}

void report_as_xpu(int on) { as_xpu = on; }

void set_wait(void (*wait)()) { wait_for_device = wait; }

void report_call(const char* name, int64_t start, int64_t end, int64_t correlation) {
  keep({as_xpu ? ActivityType::XPU_RUNTIME : ActivityType::CUDA_RUNTIME, name, start, end,
        int(correlation), processId(), as_xpu ? systemThreadId() : handle()});
}

// Kineto gives these no process, thread or correlation.
void report_overhead(const char* name, int64_t start, int64_t end) {
  keep({ActivityType::OVERHEAD, name, start, end, 0, -1, 0});
}

void report_work(const char* name, int64_t start, int64_t end, int64_t correlation) {
  bool is_copy = std::string(name).starts_with("Memcpy");
  keep({is_copy ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL, name, start, end,
        int(correlation), 0, 7});
}

// The function that CUDA's caching allocator calls.
void report_block(int64_t address, int64_t size) {
  if (c10::memoryProfilingEnabled()) meet_thread();
  c10::Device device(as_xpu ? c10::kXPU : c10::kCUDA, 0);
  c10::reportMemoryUsageToProfiler(reinterpret_cast<void*>(address), size, 0, 0, device);
}

// Hides from the profiler, and shows again, the host's work that plays the device's part.
void swap_profiler_state() {
  auto current = c10::ThreadLocalDebugInfo::current();
  c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(hidden_state);
  hidden_state = current;
  bool was_recording = at::isRecordFunctionEnabled();
  at::enableRecordFunction(hidden_recording);
  hidden_recording = was_recording;
  is_hidden = !is_hidden;
  hidden_threads += is_hidden ? 1 : -1;
  c10::SetCPUAllocator(hidden_threads ? &hidden_allocator : c10::GetDefaultCPUAllocator());
}
}
