#include "daemon/config/toml_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::config {
namespace {

constexpr size_t kMaxFileBytes = 64 * kKiB;
// The most unquoted values that are repaired. Each repair parses the file again.
constexpr int kMaxBareValues = 64;

// Reads without seeking, so that a pipe works too.
absl::StatusOr<std::string> ReadText(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(fopen(path.c_str(), "re"), fclose);
  std::string text(kMaxFileBytes + 1, '\0');
  if (file != nullptr) text.resize(fread(text.data(), 1, text.size(), file.get()));
  if (file == nullptr || ferror(file.get()) != 0) return ErrnoError(errno, "cannot read it");
  if (text.size() > kMaxFileBytes) {
    return InvalidArgument("it is over %s; name the TOML file of settings",
                           FormatBytes(kMaxFileBytes));
  }
  if (absl::StrContains(text, '\0'))
    return InvalidArgument("it is not UTF-8 text; save it as UTF-8");
  return text;
}

// Puts quotes around that line's value, if it is plain text such as `8 GiB` or `node-0:7450`.
bool QuoteValue(std::string& text, size_t line_number) {
  std::vector<std::string> lines = absl::StrSplit(text, '\n');
  if (line_number < 1 || line_number > lines.size()) return false;
  std::string& line = lines[line_number - 1];
  const size_t equals = line.find('=');
  if (equals == std::string::npos) return false;
  const absl::string_view rest = absl::string_view(line).substr(equals + 1);
  const absl::string_view value =
      absl::StripAsciiWhitespace(rest.substr(0, std::min(rest.find(" #"), rest.find("\t#"))));
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(" *,-./:=_", c);
  };
  if (value.empty() || !std::ranges::all_of(value, is_plain)) return false;
  line = absl::StrCat(line.substr(0, equals), "= '", value, "'");
  text = absl::StrJoin(lines, "\n");
  return true;
}

absl::StatusOr<toml::table> Parse(std::string text, const std::string& file) {
  for (int quoted = 0;; ++quoted) {
    try {
      return toml::parse(text);
    } catch (const toml::parse_error& error) {
      if (quoted < kMaxBareValues && QuoteValue(text, error.source().begin.line)) continue;
      return InvalidArgument("%s, line %d: %s. Write each setting as in: host-memory = \"8GiB\"",
                             file, error.source().begin.line, std::string(error.description()));
    }
  }
}

std::optional<std::string> Spell(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return absl::StrCat(number->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  if (!node.is_array()) return std::nullopt;
  std::string list;
  for (const toml::node& item : *node.as_array()) {
    if (!item.is_string()) return std::nullopt;
    absl::StrAppend(&list, list.empty() ? "" : ",", item.as_string()->get());
  }
  return list;
}

}  // namespace

absl::StatusOr<std::map<std::string, GivenValue>> ReadTomlFile(const std::string& path) {
  const std::string file = "config file " + Quote(path);
  const absl::StatusOr<std::string> text = ReadText(path);
  if (!text.ok()) return WithContext(text.status(), file);
  RDMAD_ASSIGN_OR_RETURN(const toml::table table, Parse(*text, file));

  std::map<std::string, GivenValue> values;
  for (const auto& [key, node] : table) {
    std::string name(key.str());
    const std::string origin =
        absl::StrCat(file, ", line ", key.source().begin.line, ", key ", Quote(name));
    const std::optional<std::string> value = Spell(node);
    if (!value) {
      return InvalidArgument(
          "%s: give a string, a whole number, true or false, or a list of strings, and no "
          "[section]",
          origin);
    }
    std::ranges::replace(name, '_', '-');
    if (!values.try_emplace(name, GivenValue{*value, origin}).second) {
      return InvalidArgument("%s: it is set twice; keep one", origin);
    }
  }
  return values;
}

}  // namespace rdmad::config
