#include "daemon/config/toml_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad {
namespace {

constexpr size_t kMaxFileBytes = 64 * kKiB;

// Streams, not seeks, so that a pipe works too.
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
  toml::table table;
  try {
    table = toml::parse(*text);
  } catch (const toml::parse_error& error) {
    return InvalidArgument("%s, line %d: %s. Write each setting as in: host-memory = \"8GiB\"",
                           file, error.source().begin.line, std::string(error.description()));
  }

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

}  // namespace rdmad
