#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace rdmad::ctl {

// Writes "rdmactl: message" to standard error.
void Complain(absl::string_view message);

inline std::string OrDash(const std::string& text) { return text.empty() ? "-" : text; }

// Lines up the cells of each column. The first row is the heading.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

// One line on standard error that redraws itself, if that is a terminal. It is wiped at the end.
class ProgressLine {
 public:
  explicit ProgressLine(std::string label);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void Show(absl::string_view text) const;
  void Wipe() const;

  // A total of zero means that the work has not begun.
  void Update(uint64_t done_bytes, uint64_t total_bytes);

 private:
  const std::string label_;
  const bool enabled_;
  absl::Time began_;
};

}  // namespace rdmad::ctl
