"""One extension that uses everything in the lean headers, to be built with torch's too.

Expressions are cases of a few functions, because each function takes pybind11 a second to compile.
"""

import re

TENSORS = """
x ; Tensor() ; x.contiguous() ; x.contiguous(at::MemoryFormat::ChannelsLast) ; x.clone()
x.clone(at::MemoryFormat::Contiguous) ; x.to(torch::kFloat32) ; x.to(torch::kInt64)
x.to(y.dtype()) ; x.to(y.device()) ; x.to(y.options()) ; x.to(y) ; x.to(torch::kCPU)
x.to(x.device(), torch::kHalf) ; x.to(torch::kFloat, false, true) ; x.toType(at::kDouble)
x.to(x.options(), false, false, at::MemoryFormat::Contiguous) ; x.type_as(y) ; x.cpu()
x.repeat({2, 1, 1, 3}) ; x.new_zeros({2, 3}) ; x.new_zeros({2}, torch::kInt32)
x.new_empty({4}).zero_() ; x.view({-1}) ; x.view(-1) ; x.view({x.size(0), -1}) ; x.view(at::kInt)
x.view_as(y) ; x.reshape({-1, 2}) ; x.reshape_as(y) ; x.expand({2, -1, -1}) ; x.expand_as(y)
x.permute({1, 0}) ; x.transpose(0, -1) ; x.transpose(0, 7) ; x.flatten() ; x.flatten(1)
x.squeeze(0) ; x.squeeze({0, 1}) ; x.unsqueeze(-1) ; x.unsqueeze(9) ; x.select(1, -1) ; x[0]
x[1][2] ; x[99] ; x.narrow(0, 1, 1) ; x.slice(0, 1) ; x.slice(-1, 0, 3, 2)
x.slice(0, c10::nullopt, -1) ; x.slice(5) ; x.zero_() ; x.fill_(2.5) ; x.fill_(true) ; x.copy_(y)
x.relu_() ; -x ; x + y ; x - y ; x * y ; x / y ; x + 2 ; x - 0.1f ; x * 0.1 ; x / 3 ; 2 + x
2.5 - x ; 0.1 * x ; 7 / x ; x += y ; x -= 1 ; x *= 0.5 ; x /= y ; x * size_t(3) ; x + true
x.pow(2) ; x.pow(0.5) ; x.pow(y) ; x.add_(1) ; x.mul_(y) ; x.div_(2) ; x.sub_(y) ; x.pow_(2)
torch::add(x, y) ; torch::mul(x, 3) ; at::div(x, y) ; at::sub(x, 1.5) ; torch::pow(x, 3)
x.clamp(0) ; x.clamp(-0.5, 0.5) ; torch::clamp(x, c10::nullopt, 1) ; x.clamp_min(0)
x.clamp_max(0.5) ; x.sum(0) ; x.sum(-1, true) ; x.sum({1, 0}) ; x.sum({1}, false, torch::kDouble)
x.sum(c10::nullopt, true) ; x.sum(std::vector<int64_t>{}) ; x.mean(1) ; x.mean({-1, 0}, true)
torch::sum(x, 1) ; torch::mean(x, {0}, true) ; x.softmax(-1) ; torch::softmax(x, 0) ; x.cumsum(0)
torch::cumsum(x, 1) ; x.flip(0) ; torch::flip(x, {0, 1}) ; std::get<0>(x.max(1))
std::get<1>(torch::max(x, 0, true)) ; std::get<1>(x.min(-1)) ; std::get<0>(torch::min(x, 0))
torch::cat({x, y}) ; torch::cat(std::vector<Tensor>{x, x, x}, -1) ; torch::stack({x, y}, 1)
torch::matmul(x, y.t()) ; x.mm(y.t()) ; torch::bmm(x.unsqueeze(0), y.t().unsqueeze(0))
torch::addmm(x.sum(), x, y.t()) ; torch::linear(x, y) ; torch::linear(x, y, y.sum(1))
torch::linear(x, y, Tensor()) ; torch::maximum(x, y) ; torch::minimum(x, y) ; torch::max(x, y)
x.min(y) ; torch::conv1d(x[0], x[0]) ; torch::conv2d(x, x) ; torch::conv2d(x, x, {}, 2, {1, 0})
torch::conv2d(x, x, x.sum({1, 2, 3}), {1, 1}, 2, 2) ; torch::conv3d(x.unsqueeze(0), x.unsqueeze(0))
torch::empty({2, 3}).zero_() ; torch::empty({}, x.options()).zero_() ; torch::empty({-1})
torch::empty({1, 2, 3, 4}, x.options(), at::MemoryFormat::ChannelsLast).zero_()
torch::zeros(x.sizes(), x.options()) ; torch::zeros(3, torch::kInt64) ; torch::zeros({0})
torch::zeros({2}, x.device()) ; torch::ones({2}, x.dtype()) ; at::ones(x.sizes().vec())
torch::ones({2}, torch::TensorOptions().dtype(torch::kUInt8).device(x.device()))
torch::ones({2}, torch::dtype(torch::kBool).device(torch::kCPU))
torch::ones({2}, torch::device(x.device()).dtype(x.dtype()))
torch::full({2}, 3) ; torch::full({2}, 3.5f) ; torch::full({2}, true)
torch::full({2}, -INFINITY, x.options()) ; torch::arange(4) ; torch::arange(0.5, 3, x.device())
torch::arange(5, x.options()) ; torch::rand({3}, x.options()) ; torch::randn({3})
torch::empty_like(x).zero_() ; torch::zeros_like(x) ; torch::ones_like(x, torch::kInt16)
torch::zeros_like(x, x.options().dtype(torch::kFloat64), at::MemoryFormat::Contiguous)
torch::full_like(x, 2.5) ; torch::rand_like(x) ; torch::randn_like(x) ; x * x.sum().item()
"""
UNARY = "abs cos detach erf exp log max mean min neg reciprocal relu rsqrt sigmoid sin sqrt square"
UNARY += " squeeze sum t tanh"

# Each is printed with c10::str.
TEXTS = """
x.defined() ; x.dim() ; x.ndimension() ; x.numel() ; x.size(0) ; x.size(-1) ; x.size(2) ; x.size(-3)
x.stride(0) ; x.stride(-1) ; x.stride(5) ; x.sizes() ; x.strides() ; x.sizes().size()
x.sizes().back() ; x.sizes().front() ; x.sizes() == y.sizes() ; x.sizes() != y.sizes().vec()
x.sizes() == at::IntArrayRef({3, 4}) ; x.sizes().equals({3, 4}) ; x.is_contiguous()
x.is_contiguous(at::MemoryFormat::ChannelsLast) ; x.scalar_type() ; x.dtype() ; x.device()
x.device().type() ; int(x.device().index()) ; int(x.get_device()) ; x.device().is_cuda()
x.device() == y.device() ; x.device() == torch::kCUDA ; x.device().type() == torch::kCPU
x.is_cuda() ; x.is_cpu() ; x.element_size() ; x.nbytes() ; x.dtype().itemsize()
x.dtype() == torch::kFloat32 ; torch::kHalf != x.dtype() ; x.dtype() == y.dtype()
x.scalar_type() == at::ScalarType::Double ; x.options().dtype() ; x.options().device()
torch::TensorOptions().dtype() ; c10::toString(x.scalar_type()) ; x.is_floating_point()
x.requires_grad() ; x.storage_offset() ; at::device_of(x).has_value() ; x.data_ptr() == nullptr
x.data_ptr<float>() == x.data_ptr() ; x.const_data_ptr<float>() == x.const_data_ptr()
x.mutable_data_ptr<int64_t>() == x.mutable_data_ptr() ; x.data_ptr<at::Half>() != nullptr
x.data_ptr<bool>() != nullptr ; x.item<float>() ; x.item<int>() ; x.item<bool>()
x.sum().item<double>() ; x.sum().item<int64_t>() ; x.sum().item().toInt()
int(x.sum().item<uint8_t>()) ; (x.to(at::kDouble).sum() * 1e300).item<float>()
(x.sum() / 0).item<int>() ; at::Scalar(-1).toFloat() ; at::Scalar(2.9).toLong()
at::Scalar(1e10).toInt() ; at::Scalar(0.5).toBool() ; at::Scalar(1).toDouble()
1e-7, ' ', 1234567.0f, 'c', -3, size_t(-1), true, int8_t(65), short(7), std::string("é")
first_through_accessor(x) ; dispatched_floating(x) ; dispatched_half(x) ; dispatched_two(x)
dispatched_all(x) ; dispatched_integral(x) ; dispatched_reduced(x) ; streamed(x)
caught(x) ; x.options() ; torch::TensorOptions() ; torch::dtype(at::kInt).device(at::kCUDA, 1)
x.options().dtype(at::kHalf) ; x.type().is_cuda() ; x.type().scalarType() ; x.type() == y.type()
x.type().device_type() ; torch::zeros({1}, x.type()).dtype() ; x.data<float>() == x.data_ptr()
x.is_non_overlapping_and_dense() ; int(x.suggest_memory_format()) ; formats(x) ; sums_in()
(c10::DeviceGuard(x.device()), at::OptionalDeviceGuard(at::device_of(x)), 1)
at::globalContext().deterministicAlgorithms()
"""

FAILURES = """
TORCH_CHECK(x.dim() == 9) ; TORCH_CHECK(false, "x is ", x.sizes(), " of ", x.scalar_type(), 1.5)
TORCH_CHECK(true, x.size(99)) ; TORCH_CHECK_VALUE(false, "v") ; TORCH_CHECK_TYPE(false, "t")
TORCH_CHECK_INDEX(false, "i") ; AT_ERROR("no ", 3) ; TORCH_CHECK_EQ(x.dim(), 9)
TORCH_CHECK_NE(1, 1) << "more " << 2 ; TORCH_CHECK_LT(2, 1) ; TORCH_CHECK_LE(2, 2)
TORCH_CHECK_GT(1, 2) ; TORCH_CHECK_GE(1.5, 2) ; TORCH_INTERNAL_ASSERT(x.dim() == 9, "why")
AT_ASSERT(false) ; AT_ASSERTM(false, "m") ; throw std::runtime_error("r")
throw std::invalid_argument("i") ; throw std::out_of_range("o") ; throw 1
"""

# Each is computed in both 16-bit types. The result's size shows its type.
REDUCED = """
a + b ; a - b ; a * b ; a / b ; -a ; a + 0.1f ; 0.1f - a ; a * 0.1 ; 0.1 / a ; a + 2049 ; 3 / a
a * int64_t(257) ; int64_t(3) - a ; a += b ; a *= 0.3f ; a /= 3 ; f += a ; f /= b ; a < b ; a == b
a > 0 ; a.x ; T(0.1) ; T(1, T::from_bits()) ; std::max(a, b) ; expf(a) ; abs(f) ; L::min()
L::max() ; L::lowest() ; L::epsilon() ; L::infinity() ; L::quiet_NaN().x
"""

# Each has a function that returns its argument.
TYPES = {
    "int": "int",
    "int64": "int64_t",
    "uint8": "uint8_t",
    "size": "size_t",
    "float": "float",
    "double": "double",
    "bool": "bool",
    "string": "const std::string&",
    "tensor": "const torch::Tensor&",
    "reference": "torch::Tensor&",
    "optional": "c10::optional<torch::Tensor>",
    "optional_int": "const std::optional<int64_t>&",
    "ints": "std::vector<int64_t>",
    "nested": "std::vector<std::vector<double>>",
    "tensors": "const std::vector<torch::Tensor>&",
    "tuple": "std::tuple<torch::Tensor, int>",
    "pair": "std::pair<int, float>",
}


def cases(text):
    return [case.strip() for case in re.split(r" ; |\n", text) if case.strip()]


CASES = {
    "tensor": cases(TENSORS) + [x for n in UNARY.split() for x in (f"x.{n}()", f"torch::{n}(x)")],
    "text": cases(TEXTS),
    "failure": cases(FAILURES),
    "reduced": cases(REDUCED),
}


def switch(kind, statement):
    rows = (
        f"case {i}: {{ {statement.format(case)}; }} break;" for i, case in enumerate(CASES[kind])
    )
    return "switch (i) {\n" + "\n".join(rows) + "\n}"


def dispatcher(name, macro):
    body = '"op", [&] { return c10::str(sizeof(scalar_t), x.data_ptr<scalar_t>() != nullptr); }'
    return f"std::string dispatched_{name}(Tensor x) {{ return {macro}x.scalar_type(), {body}); }}"


HELPERS = f"""
#include <ATen/AccumulateType.h>
using torch::Tensor;
template <typename... T>
std::string sizes_of() {{
  return c10::str(sizeof(at::acc_type<T, true>) * 10 + sizeof(at::acc_type<T, false>)...);
}}
std::string sums_in() {{ return sizes_of<at::Half, at::BFloat16, float, double, int8_t, bool>(); }}
std::string formats(Tensor x) {{
  std::string found;
  for (int bits = 0; bits < 32; ++bits) {{
    std::vector<int64_t> sizes;
    for (int axis = 0; axis < 5; ++axis) sizes.push_back(1 + (bits >> axis & 1));
    const Tensor five = x.new_empty(sizes), four = five[0];
    for (const Tensor& y : {{five, five.permute({{0, 4, 1, 2, 3}}), five.permute({{0, 4, 2, 1, 3}}),
                            four, four.permute({{0, 3, 1, 2}}), four.permute({{1, 3, 0, 2}})}})
      found += '0' + int(y.suggest_memory_format());
  }}
  return found;
}}
{dispatcher("floating", "AT_DISPATCH_FLOATING_TYPES(")}
{dispatcher("half", "AT_DISPATCH_FLOATING_TYPES_AND_HALF(")}
{dispatcher("two", "AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::ScalarType::BFloat16, ")}
{dispatcher("all", "AT_DISPATCH_ALL_TYPES_AND(at::kBool, ")}
{dispatcher("integral", "AT_DISPATCH_INTEGRAL_TYPES(")}
{dispatcher("reduced", "AT_DISPATCH_REDUCED_FLOATING_TYPES(")}
float first_through_accessor(Tensor x) {{
  const Tensor on_host = x.cpu();
  const auto rows = on_host.accessor<float, 2>();
  return x.numel() ? rows[rows.size(0) - 1][0] + rows.stride(1) : 0;
}}
std::string streamed(Tensor x) {{
  std::ostringstream out;
  out << x.sizes() << x.dtype() << x.scalar_type() << x.device();
  return out.str();
}}
std::string caught(Tensor x) {{
  try {{ x.view({{7, 11}}); }} catch (const c10::Error&) {{ return "caught"; }}
  return "";
}}
"""

CPP = f"""
Tensor tensor_case(int i, Tensor x, Tensor y, bool undefined) {{
  if (undefined) x = Tensor();
  {switch("tensor", "return {}")}
  return x;
}}
std::string text_case(int i, Tensor x, Tensor y, bool undefined) {{
  if (undefined) x = Tensor();
  {switch("text", "return c10::str({})")}
  return "";
}}
void failure_case(int i, Tensor x) {{ {switch("failure", "{}")} }}

template <typename T>
std::pair<double, size_t> reduced(int i, T a, T b) {{
  using L = std::numeric_limits<T>;
  float f = -0.3f;
  {switch("reduced", "const auto r = ({}); return {{double(r), sizeof r}}")}
  return {{}};
}}
auto reduced_case(int i, float a, float b) {{
  return std::make_tuple(reduced<at::Half>(i, a, b), reduced<at::BFloat16>(i, a, b));
}}

{"".join(f"{kind} same_{name}({kind} value) {{ return value; }}" for name, kind in TYPES.items())}
std::vector<int64_t> same_sizes(at::IntArrayRef sizes) {{ return sizes.vec(); }}

Tensor kept = torch::ones({{2}});
Tensor swap_kept(Tensor x) {{ std::swap(x, kept); return x; }}

Tensor scaled(Tensor x, double factor);
Tensor row_sums(Tensor x);
Tensor product(Tensor a, Tensor b);
std::vector<int64_t> gpu_state(Tensor x);
void bad_launch();
"""

CUDA = """
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

template <typename T>
__global__ void scale(T* out, const T* x, float factor, int64_t n) {
  const int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] > T(0) ? T(__ldg(x + i) * factor) : x[i] * x[i] + 1;
}

torch::Tensor scaled(torch::Tensor x, double factor) {
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  x = x.contiguous();
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "scaled", ([&] {
    scale<scalar_t><<<x.numel() / 256 + 1, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        out.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(), factor, x.numel());
  }));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

__global__ void add_up(torch::PackedTensorAccessor64<float, 1> out,
                       const torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits> x) {
  for (int column = 0; column < x.size(1); ++column) out[blockIdx.x] += x[blockIdx.x][column];
}

torch::Tensor row_sums(torch::Tensor x) {
  auto out = torch::zeros({x.size(0)}, x.options());
  add_up<<<x.size(0), 1>>>(out.packed_accessor64<float, 1>(),
                           x.packed_accessor32<float, 2, torch::RestrictPtrTraits>());
  return out;
}

torch::Tensor product(torch::Tensor a, torch::Tensor b) {
  const int m = a.size(0), k = a.size(1), n = b.size(1);
  auto out = torch::empty({m, n}, a.options());
  const float one = 1, zero = 0;
  const auto status = cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_N, n,
      m, k, &one, b.data_ptr<float>(), n, a.data_ptr<float>(), k, &zero, out.data_ptr<float>(), n);
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed with ", status);
  return out;
}

std::vector<int64_t> gpu_state(torch::Tensor x) {
  const c10::cuda::CUDAGuard guard(x.device());
  const auto stream = c10::cuda::getCurrentCUDAStream();
  stream.synchronize();
  return {int64_t(stream.stream()), stream.device_index(), c10::cuda::current_device(),
          int64_t(cudaStream_t(at::cuda::getDefaultCUDAStream())),
          at::cuda::getCurrentDeviceProperties()->multiProcessorCount};
}

void bad_launch() {
  scale<float><<<1, 4096>>>(nullptr, nullptr, 0, 0);
  AT_CUDA_CHECK(cudaGetLastError());
}
"""

FUNCTIONS = [
    *(f"{kind}_case" for kind in CASES),
    *(f"same_{name}" for name in [*TYPES, "sizes"]),
    *("swap_kept", "scaled", "row_sums", "product", "gpu_state", "bad_launch"),
]
