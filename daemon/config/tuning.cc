#include "daemon/config/tuning.h"

#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/config/nccl_settings.h"
#include "transports/transport.h"

namespace rdmad::config {
namespace {

struct Bounds {
  int least;
  int most;
};

constexpr Bounds kClasses = {0, UINT8_MAX};
constexpr Bounds kLevels = {0, verbs::kMaxServiceLevel};
constexpr Bounds kKeys = {1, UINT16_MAX};
constexpr Bounds kKeyIndexes = {0, UINT16_MAX};
constexpr Bounds kQueuePairs = {1, kMaxLanes};
constexpr Bounds kNcclQueuePairs = {1, 128};
constexpr Bounds kNcclOrderings = {0, 2};  // Off, on, and on if supported.
constexpr int kNcclUnset = -1;
constexpr int kKeyOfNoPartition = 0x8000;

template <typename T>
absl::Status SetNumber(verbs::Tuned<T>& setting, const std::string& text, Bounds bounds,
                       absl::string_view advice) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  absl::string_view digits = lower;
  int number = 0;
  const bool parsed = absl::ConsumePrefix(&digits, "0x") ? absl::SimpleHexAtoi(digits, &number)
                                                         : absl::SimpleAtoi(digits, &number);
  if (!parsed || number < bounds.least || number > bounds.most) {
    return InvalidArgument("%s is not a whole number from %d to %d; %s", Quote(text), bounds.least,
                           bounds.most, advice);
  }
  setting.value = static_cast<T>(number);
  return absl::OkStatus();
}

class Completion {
 public:
  Completion(const std::map<std::string, GivenValue>& given, std::vector<Finding>& findings)
      : given_(given), findings_(findings) {}

  template <typename T>
  void Complete(verbs::Tuned<T>& setting, const char* name, const char* variable, Bounds bounds) {
    if (const auto given = given_.find(name); given != given_.end()) {
      setting.origin = given->second.origin;
      return;
    }
    const GivenValue found = nccl_.Find(variable);
    if (found.text.empty()) return;
    // As in NCCL: decimal, 0x or octal, up to the first character that is no digit.
    char* end = nullptr;
    const int64_t number = std::strtoll(found.text.c_str(), &end, 0);
    if (number == kNcclUnset) return;
    if (end != found.text.c_str() && number >= bounds.least && number <= bounds.most) {
      setting = {static_cast<T>(number), found.origin};
      return;
    }
    findings_.push_back(
        {Problem::kNcclSettingIgnored,
         absl::StrFormat("%s is %s, which is not a whole number from %d to %d", found.origin,
                         Quote(found.text), bounds.least, bounds.most)});
  }

 private:
  const std::map<std::string, GivenValue>& given_;
  std::vector<Finding>& findings_;
  const NcclSettings nccl_;
};

}  // namespace

absl::Status SetTrafficClass(const std::string& value, Options& options) {
  return SetNumber(options.tuning.traffic_class, value, kClasses,
                   "give four times the DSCP, as in 104 for DSCP 26");
}

absl::Status SetServiceLevel(const std::string& value, Options& options) {
  return SetNumber(options.tuning.service_level, value, kLevels,
                   "give the level that NCCL_IB_SL would have");
}

absl::Status SetPartitionKey(const std::string& value, Options& options) {
  constexpr const char* kAdvice =
      "give a key from /sys/class/infiniband/*/ports/*/pkeys, as in 0x8001";
  RDMAD_RETURN_IF_ERROR(SetNumber(options.tuning.pkey, value, kKeys, kAdvice));
  if (options.tuning.pkey.value != kKeyOfNoPartition) return absl::OkStatus();
  return InvalidArgument("%s names no partition; %s", Quote(value), kAdvice);
}

absl::Status SetQueuePairs(const std::string& value, Options& options) {
  return SetNumber(options.tuning.queue_pairs, value, kQueuePairs,
                   "it counts those of one rail, where 2 to 4 are usual");
}

absl::Status SetRelaxedOrdering(const std::string& value, Options& options) {
  const std::string word = absl::AsciiStrToLower(value);
  bool on = word == "on";
  if (!on && word != "off" && !absl::SimpleAtob(word, &on)) {
    return InvalidArgument("%s is neither on nor off", Quote(value));
  }
  options.tuning.relaxed_ordering.value = on;
  return absl::OkStatus();
}

void CompleteTuning(const std::map<std::string, GivenValue>& given, verbs::Tuning& tuning) {
  Completion all(given, tuning.findings);
  all.Complete(tuning.traffic_class, "traffic-class", "NCCL_IB_TC", kClasses);
  all.Complete(tuning.service_level, "service-level", "NCCL_IB_SL", kLevels);
  all.Complete(tuning.pkey, "pkey", "NCCL_IB_PKEY_VALUE", kKeys);
  if (!tuning.pkey.value) all.Complete(tuning.pkey_index, "pkey", "NCCL_IB_PKEY", kKeyIndexes);
  all.Complete(tuning.relaxed_ordering, "relaxed-ordering", "NCCL_IB_PCI_RELAXED_ORDERING",
               kNcclOrderings);
  all.Complete(tuning.queue_pairs, "queue-pairs", "NCCL_IB_QPS_PER_CONNECTION", kNcclQueuePairs);
  if (tuning.queue_pairs.value > kMaxLanes) {
    absl::StrAppendFormat(&tuning.queue_pairs.origin, ", which asks for %d",
                          *std::exchange(tuning.queue_pairs.value, kMaxLanes));
  }
}

}  // namespace rdmad::config
