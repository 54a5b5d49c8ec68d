// What users type, and text that comes from other nodes.
#include <array>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/rdmactl/sharding.h"
#include "common/check.h"
#include "common/names.h"
#include "common/text.h"
#include "daemon/catalog/keys.h"
#include "daemon/config/settings.h"
#include "tests/fuzz/targets.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

void ApplyToEverySetting(const std::string& value) {
  for (const Setting& setting : AllSettings()) {
    Options options;
    const absl::Status applied = setting.apply(value, options);
    RDMAD_CHECK(applied.ok() || Printable(applied.message()) == applied.message());
    for (const std::optional<HostPort>& address : {options.listen, options.join}) {
      if (address) RDMAD_CHECK(HostPort::Parse(address->ToString()).ok());
    }
    if (options.etcd) RDMAD_CHECK(EtcdUrl::Parse(options.etcd->ToString()).ok());
  }
}

std::vector<std::string> SettingSeeds() {
  return {"[::1]:7450", "etcd://a:2379,b:2379/jobs", "1.5 GiB",   "100Gb/s", "mlx5_0:1=3,7",
          "true",       "team/policy=2GiB, *=1G",    "verbs,tcp", "warning", "12"};
}

void ShowText(const std::string& text) {
  const std::string shown = Printable(text);
  RDMAD_CHECK(IsUtf8(shown) && shown.find_first_of("\n\r\x1b") == std::string::npos);
  RDMAD_CHECK(IsUtf8(Quote(text)) && (!IsUtf8(text) || IsUtf8(Abbreviate(text, 9))));
  if (CheckCompoundName("name", text).ok()) RDMAD_CHECK(IsUtf8(text));
}

std::vector<std::string> TextSeeds() { return {"org/modèle", "\x1b[2J\xf0\x9f\x99\x82"}; }

template <typename Key>
void RequireRoundTrip(const Key& key) {
  if constexpr (!std::is_same_v<Key, std::monostate>) {
    const auto again = ParseKey(FormatKey(key));
    RDMAD_CHECK(std::holds_alternative<Key>(again));
    RDMAD_CHECK(FormatKey(std::get<Key>(again)) == FormatKey(key));
  }
}

void ReadKey(const std::string& text) {
  std::visit([](const auto& key) { RequireRoundTrip(key); }, ParseKey(text));
}

std::vector<std::string> KeySeeds() {
  const ModelKey model = {"team", "org/model"};
  return {FormatKey(MemberKey{"a"}), FormatKey(model), FormatKey(ModelKey{"team", "m", "group"}),
          FormatKey(PartKey{model, 7}), FormatKey(HoldingKey{model, "a"})};
}

void ReadSharding(const std::string& text) {
  const std::vector<std::string> words = absl::StrSplit(text, ' ');
  auto sharding = ctl::Sharding::Parse(words[0], {words.begin() + 1, words.end()});
  if (!sharding.ok()) return;
  const Dims shape = {5, 12};
  const absl::StatusOr<Box> box = sharding->BoxOf("layer.o_proj", shape);
  RDMAD_CHECK(!box.ok() || box->Elements() == 0 || Box::Whole(shape).Contains(*box));
}

std::vector<std::string> ShardingSeeds() { return {"1/3 *o_proj=-1 *norm*=none"}; }

constexpr auto kTextTargets = std::to_array<FuzzTarget>({
    {"settings", ApplyToEverySetting, SettingSeeds},
    {"text", ShowText, TextSeeds},
    {"catalog_key", ReadKey, KeySeeds},
    {"sharding", ReadSharding, ShardingSeeds},
});

}  // namespace

std::span<const FuzzTarget> TextTargets() { return kTextTargets; }

}  // namespace rdmad::test
