// What torch's C++ core needs from CUDA to make tensors and run autograd, with no driver behind it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdint>

extern "C" {
int64_t live_bytes = 0;
int64_t peak_bytes = 0;
}

namespace {

const c10::Device kCard(c10::kCUDA, 0);

// Hands out addresses with no memory behind them, and never the same one twice. It only counts.
struct CountingAllocator : c10::Allocator {
  uintptr_t next = uintptr_t{1} << 60;

  static void release(void* size) { live_bytes -= reinterpret_cast<intptr_t>(size); }

  c10::DataPtr allocate(size_t bytes) override {
    const size_t size = (bytes + 511) / 512 * 512;  // as the caching allocator rounds
    live_bytes += size;
    peak_bytes = std::max(peak_bytes, live_bytes);
    next += size + 512;
    return {reinterpret_cast<void*>(next - size), reinterpret_cast<void*>(size), release, kCard};
  }

  void copy_data(void*, const void*, size_t) const override {}
} allocator;

// One card with one stream. The streams that Python code makes are simulated in fake_gpu.py.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return kCard; }
  c10::Device exchangeDevice(c10::Device) const override { return kCard; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kCard); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
} guard;

}  // namespace

namespace at {

struct DriverlessHooks : CUDAHooksInterface {
  explicit DriverlessHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  int getNumGPUs() const override { return 1; }
};

// torch reads this registry once, so the library must be loaded before torch is imported.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, DriverlessHooks)

}  // namespace at

extern "C" {

// Call it after torch's import, which registers the real guard.
void install_guard() { c10::impl::registerDeviceGuard(c10::kCUDA, &guard); }

void* counting_allocator() { return &allocator; }

void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  storage->set_data_ptr_noswap(allocator.allocate(bytes));
  storage->set_nbytes(bytes);
}
}
