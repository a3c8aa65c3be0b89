// A PyTorch device, "far", for machines without a GPU. It has four indices and a current one.
//
// PyTorch treats it as it does CUDA: NumPy cannot view its memory, and tensors on different indices
// do not mix. It counts the bytes that are copied to and from the host.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cstdlib>
#include <cstring>
#include <map>
#include <torch/library.h>

static thread_local int far_current;

extern "C" {
long far_used; // a bit for each index that has had memory
long far_copied_bytes, far_largest_copy, far_unpinned_bytes;
int far_get(void)
{
    return far_current;
}
void far_set(int index)
{
    far_current = index;
}
}

namespace
{

constexpr auto FAR = c10::DeviceType::PrivateUse1;
using at::IntArrayRef;
using at::Tensor;
using std::optional;

std::map<const void *, size_t> pinned;

bool is_pinned(const void *data)
{
    auto next = pinned.upper_bound(data);
    return next != pinned.begin() &&
           data < static_cast<const char *>(std::prev(next)->first) + std::prev(next)->second;
}

void release(void *data)
{
    pinned.erase(data);
    std::free(data);
}

struct Allocator : c10::Allocator {
    bool pins;
    explicit Allocator(bool pins) : pins(pins)
    {
    }
    c10::DataPtr allocate(size_t bytes) override
    {
        void *data = std::malloc(bytes + 1);
        if (pins)
            pinned[data] = bytes;
        else
            far_used |= 1 << far_current;
        return {data, data, release, pins ? c10::Device(c10::kCPU) : c10::Device(FAR, far_current)};
    }
    void copy_data(void *to, const void *from, size_t bytes) const override
    {
        std::memcpy(to, from, bytes);
    }
} on_device(false), on_host(true);

struct Guard : c10::impl::NoOpDeviceGuardImpl<FAR> {
    c10::Device getDevice() const override
    {
        return c10::Device(FAR, far_current);
    }
    void uncheckedSetDevice(c10::Device to) const noexcept override
    {
        far_current = to.has_index() ? to.index() : far_current;
    }
    void setDevice(c10::Device to) const override
    {
        uncheckedSetDevice(to);
    }
    c10::Device exchangeDevice(c10::Device to) const override
    {
        c10::Device before = getDevice();
        setDevice(to);
        return before;
    }
    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override
    {
    }
    void block(void *, const c10::Stream &) const override
    {
    }
    c10::Stream getStream(c10::Device of) const noexcept override
    {
        return c10::Stream(c10::Stream::DEFAULT, of);
    }
    c10::DeviceIndex deviceCount() const noexcept override
    {
        return 4;
    }
};

struct Hooks : at::PrivateUse1HooksInterface {
    bool isBuilt() const override
    {
        return true;
    }
    bool isAvailable() const override
    {
        return true;
    }
    bool hasPrimaryContext(c10::DeviceIndex) const override
    {
        return true;
    }
    bool isPinnedPtr(const void *data) const override
    {
        return is_pinned(data);
    }
    c10::Allocator *getPinnedMemoryAllocator() const override
    {
        return &on_host;
    }
};

Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>)
{
    c10::DeviceGuard guard(*device);
    return at::detail::empty_strided_generic(shape, strides, &on_device,
                                             c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                             c10::dtype_or_default(dtype));
}

Tensor empty(IntArrayRef shape, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format)
{
    c10::DeviceGuard guard(*device);
    return at::detail::empty_generic(shape, &on_device,
                                     c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                     c10::dtype_or_default(dtype), format);
}

Tensor &set_storage(Tensor &self, c10::Storage storage, int64_t offset, IntArrayRef shape,
                    IntArrayRef strides)
{
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    self.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
    return self;
}

Tensor &set_whole_storage(Tensor &self, c10::Storage storage)
{
    int64_t count = storage.nbytes() / self.itemsize();
    return set_storage(self, std::move(storage), 0, {count}, {1});
}

Tensor behind(const Tensor &it)
{
    auto options = it.options().device(c10::kCPU);
    return it.is_cpu() ? it : at::from_blob(it.data_ptr(), it.sizes(), it.strides(), options);
}

Tensor copy(const Tensor &from, const Tensor &to, bool)
{
    if (from.is_cpu() || to.is_cpu()) {
        long bytes = to.nbytes();
        far_copied_bytes += bytes;
        far_largest_copy = std::max(far_largest_copy, bytes);
        far_unpinned_bytes += is_pinned((to.is_cpu() ? to : from).data_ptr()) ? 0 : bytes;
    }
    behind(to).copy_(behind(from));
    return to;
}

Tensor copy_and_resize(const Tensor &from, const Tensor &to)
{
    if (to.sizes() != from.sizes()) {
        Tensor room = to.new_empty(from.sizes()), self = to;
        set_storage(self, room.storage(), 0, room.sizes(), room.strides());
    }
    return copy(from, to, false);
}

// Every computation is done on the host.
void compute(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    optional<c10::Device> first;
    for (const auto &it : torch::jit::last(*stack, op.schema().arguments().size()))
        if (it.isTensor() && it.toTensor().defined() && !it.toTensor().is_cpu()) {
            first = first.value_or(it.toTensor().device());
            TORCH_CHECK(*first == it.toTensor().device(), "the tensors are on different devices");
        }
    at::native::cpu_fallback(op, stack);
}

const bool is_registered = [] {
    c10::SetAllocator(FAR, &on_device);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    return true;
}();

} // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m)
{
    m.impl("empty.memory_format", empty);
    m.impl("empty_strided", empty_strided);
    m.impl("as_strided", at::native::as_strided_tensorimpl);
    m.impl("view", at::native::view);
    m.impl("_reshape_alias", at::native::_reshape_alias);
    m.impl("set_.source_Storage", set_whole_storage);
    m.impl("set_.source_Storage_storage_offset", set_storage);
    m.impl("_copy_from", copy);
    m.impl("_copy_from_and_resize", copy_and_resize);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m)
{
    m.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>());
}
