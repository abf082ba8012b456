// TORCH_CHECK and its relatives, with torch's messages and exception classes.
#pragma once

#include <exception>

#include "object.cuh"

namespace vortex_python {

// Prints as a std::ostringstream does, whose header is slow to compile.
class Text {
 public:
  Text();
  Text(const Text&) = delete;
  ~Text();
  const char* c_str() const;
  const std::string& written() const { return *written_; }

  template <typename... Parts>
  Text& add(const char* if_none, const Parts&... parts) {
    if constexpr (sizeof...(parts) == 0) *this << if_none;
    return (*this << ... << parts);
  }

  Text& operator<<(const char* value);
  Text& operator<<(const std::string& value);
  Text& operator<<(char value);
  Text& operator<<(signed char value) { return *this << char(value); }
  Text& operator<<(unsigned char value) { return *this << char(value); }
  Text& operator<<(int value) { return *this << (long long)value; }
  Text& operator<<(long value) { return *this << (long long)value; }
  Text& operator<<(long long value);
  Text& operator<<(unsigned value) { return *this << (long long)value; }
  Text& operator<<(unsigned long value) { return *this << (unsigned long long)value; }
  Text& operator<<(unsigned long long value);
  Text& operator<<(double value);
  Text& operator<<(vortex_lean::IntArrayRef sizes);
  Text& operator<<(vortex_lean::ScalarType type);
  Text& operator<<(vortex_lean::TypeMeta type);
  Text& operator<<(vortex_lean::DeviceType type);
  Text& operator<<(vortex_lean::Device device);
  Text& operator<<(vortex_lean::TensorOptions options);
  Text& operator<<(const std::vector<int64_t>&) = delete;  // torch prints it unlike sizes.

 private:
  std::string* written_;
};

// `kind` names one of Python's exception classes, or torch's AcceleratorError.
[[noreturn]] void fail(const char* kind, const Text& message);

// Lets a macro's user append to a message: `Failure() & Text() << "a" << "b"`.
struct Failure {
  [[noreturn]] void operator&(const Text& message) const { fail("RuntimeError", message); }
};

}  // namespace vortex_python

namespace vortex_lean {

// Carries a Python exception through C++, whether torch raised it or a check did.
class Error : public std::exception {
 public:
  explicit Error(vortex_python::Object exception);
  const char* what() const noexcept override;
  const char* what_without_backtrace() const noexcept { return what(); }
  void restore_in_python() const;

 private:
  vortex_python::Object exception_, message_;
};

template <typename... Parts, typename String = std::string>
String str(const Parts&... parts) {
  return String(vortex_python::Text().add("", parts...).c_str());
}

#define VORTEX_PRINTED(Value)                                                         \
  template <typename Traits>                                                          \
  std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out, \
                                               Value value) {                         \
    return out << (vortex_python::Text() << value).c_str();                           \
  }
VORTEX_PRINTED(IntArrayRef)
VORTEX_PRINTED(ScalarType)
VORTEX_PRINTED(TypeMeta)
VORTEX_PRINTED(DeviceType)
VORTEX_PRINTED(Device)
VORTEX_PRINTED(TensorOptions)
#undef VORTEX_PRINTED

}  // namespace vortex_lean

// A bare `if`, as torch's is, so that it compiles without its semicolon too.
#define VORTEX_CHECK(kind, condition, if_none, ...)                                   \
  if (!(condition)) {                                                                 \
    ::vortex_python::fail(kind, ::vortex_python::Text().add(if_none, ##__VA_ARGS__)); \
  }
#define VORTEX_EXPECTED(text)                                                           \
  "Expected " text                                                                      \
  " to be true, but got false.  (Could this error message be improved?  If so, please " \
  "report an enhancement request to PyTorch.)"

#define TORCH_CHECK(condition, ...) \
  VORTEX_CHECK("RuntimeError", condition, VORTEX_EXPECTED(#condition), ##__VA_ARGS__)
#define TORCH_CHECK_VALUE(condition, ...) \
  VORTEX_CHECK("ValueError", condition, VORTEX_EXPECTED(#condition), ##__VA_ARGS__)
#define TORCH_CHECK_TYPE(condition, ...) \
  VORTEX_CHECK("TypeError", condition, VORTEX_EXPECTED(#condition), ##__VA_ARGS__)
#define TORCH_CHECK_INDEX(condition, ...) \
  VORTEX_CHECK("IndexError", condition, VORTEX_EXPECTED(#condition), ##__VA_ARGS__)
#define TORCH_INTERNAL_ASSERT(condition, ...)                                             \
  VORTEX_CHECK("RuntimeError", condition, "", #condition " INTERNAL ASSERT FAILED at \"", \
               __FILE__, "\":", __LINE__, ", please report a bug to PyTorch. ", ##__VA_ARGS__)

#define AT_ERROR(...)                     \
  do {                                    \
    TORCH_CHECK(false, "", ##__VA_ARGS__) \
  } while (false)
#define AT_ASSERT(...)                 \
  do {                                 \
    TORCH_INTERNAL_ASSERT(__VA_ARGS__) \
  } while (false)
#define AT_ASSERTM AT_ASSERT

#define VORTEX_COMPARE(left, sign, right)                                                        \
  if (!((left)sign(right)))                                                                      \
  ::vortex_python::Failure() & ::vortex_python::Text()                                           \
                                   << "Check failed: " #left " " #sign " " #right " (" << (left) \
                                   << " vs. " << (right) << "). "
#define TORCH_CHECK_EQ(left, right) VORTEX_COMPARE(left, ==, right)
#define TORCH_CHECK_NE(left, right) VORTEX_COMPARE(left, !=, right)
#define TORCH_CHECK_LT(left, right) VORTEX_COMPARE(left, <, right)
#define TORCH_CHECK_LE(left, right) VORTEX_COMPARE(left, <=, right)
#define TORCH_CHECK_GT(left, right) VORTEX_COMPARE(left, >, right)
#define TORCH_CHECK_GE(left, right) VORTEX_COMPARE(left, >=, right)

template <typename Item>
const Item& vortex_lean::ArrayRef<Item>::checked(size_t at, const char* end) const {
  TORCH_CHECK(!empty(), "ArrayRef: attempted to access ", end, "() of empty list");
  return data_[at];
}
