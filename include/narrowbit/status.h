#pragma once

#include <sstream>
#include <string>
#include <utility>

namespace narrowbit {

/// The outcome of a call. No entry point throws, aborts or prints.
class [[nodiscard]] Status {
 public:
  enum class Code { kOk, kInvalidArgument, kInternal };

  Status() = default;

  /// The caller's mistake. The parts are joined into the message.
  template <typename... Parts>
  static Status invalid_argument(const Parts&... parts) {
    return {Code::kInvalidArgument, join(parts...)};
  }

  /// A failure of the driver or of a vendor library.
  template <typename... Parts>
  static Status internal(const Parts&... parts) {
    return {Code::kInternal, join(parts...)};
  }

  [[nodiscard]] bool ok() const { return code_ == Code::kOk; }
  [[nodiscard]] Code code() const { return code_; }
  [[nodiscard]] const std::string& message() const { return message_; }

 private:
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  template <typename... Parts>
  static std::string join(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }

  Code code_ = Code::kOk;
  std::string message_;
};

}  // namespace narrowbit

#define NARROWBIT_RETURN_IF_ERROR(expression)                                      \
  do {                                                                             \
    if (::narrowbit::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)
