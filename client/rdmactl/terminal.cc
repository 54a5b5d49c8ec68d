#include "client/rdmactl/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/clock.h"
#include "common/environment.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::ctl {
namespace {

constexpr const char* kClearLine = "\r\033[K";
constexpr size_t kBarWidth = 20;

size_t CountCharacters(const std::string& utf8) {
  return std::ranges::count_if(
      utf8, [](char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) != 0x80; });
}

size_t TerminalColumns() {
  winsize size = {};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 4 ? size.ws_col : 80;
}

}  // namespace

void Complain(absl::string_view message) {
  absl::FPrintF(stderr, "rdmactl: %s\n", Printable(message));
}

std::string FormatTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], CountCharacters(Printable(row[i])));
  }
  std::string table;
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      absl::StrAppend(
          &table, cell,
          i + 1 == row.size() ? "\n" : std::string(widths[i] - CountCharacters(cell) + 2, ' '));
    }
  }
  return table;
}

ProgressLine::ProgressLine(std::string label)
    : label_(std::move(label)),
      enabled_(isatty(STDERR_FILENO) == 1 && GetVariable("TERM") != "dumb"),
      began_(MonotonicNow()) {}

ProgressLine::~ProgressLine() { Wipe(); }

void ProgressLine::Wipe() const {
  if (enabled_) absl::FPrintF(stderr, "%s", kClearLine);
}

void ProgressLine::Show(absl::string_view text) const {
  if (!enabled_) return;
  // A line that wrapped could not be redrawn.
  absl::FPrintF(stderr, "%s%s", kClearLine,
                Abbreviate(Printable(absl::StrCat(label_, ": ", text)), TerminalColumns() - 4));
}

void ProgressLine::Update(uint64_t done_bytes, uint64_t total_bytes) {
  if (total_bytes == 0) {
    began_ = MonotonicNow();
    return;
  }
  const double share = static_cast<double>(done_bytes) / static_cast<double>(total_bytes);
  Show(absl::StrFormat("[%-*s] %3.0f%% of %s, %s", static_cast<int>(kBarWidth),
                       std::string(static_cast<size_t>(share * kBarWidth), '#'), 100 * share,
                       FormatBytes(total_bytes), FormatRate(done_bytes, MonotonicNow() - began_)));
}

}  // namespace rdmad::ctl
