#include "daemon/catalog/group_keys.h"

#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "daemon/base/limits.h"
#include "daemon/catalog/keys.h"

namespace rdmad::catalog {
namespace {

// One write may change every seats key, and by default etcd allows 128 keys in a transaction.
constexpr int kSeatKeys = 64;
constexpr int kRanksInKey = kMaxGroupSize / kSeatKeys;

const std::string* FindValue(const Entries& entries, const std::string& key) {
  const auto found = entries.find(key);
  return found == entries.end() ? nullptr : &found->second.value;
}

// Seats keys sort after "record". So if the record is unchanged after a scan, the scan has read a
// consistent set of seats.
std::string SeatsKey(const std::string& topic, int index) {
  return absl::StrCat(topic, "seats-", index);
}

}  // namespace

ModelRecord ReadGroup(const Entries& entries, const ModelKey& key) {
  const auto record = Decode<wire::Model>(FindValue(entries, FormatKey(key)));
  if (record == nullptr) return nullptr;
  wire::Group& group = *record->mutable_group();
  group.clear_members();
  const std::string topic = GroupTopic(key);
  for (int index = 0; index < kSeatKeys && index * kRanksInKey < group.size(); ++index) {
    const auto seats = Decode<wire::Group>(FindValue(entries, SeatsKey(topic, index)));
    if (seats == nullptr) continue;
    for (wire::Group::Member& member : *seats->mutable_members()) {
      if (member.rank() >= 0 && member.rank() / kRanksInKey == index) {
        group.add_members()->Swap(&member);
      }
    }
  }
  return record;
}

wire::Write WriteGroup(const Entries& entries, const ModelKey& key, const wire::Model* record) {
  wire::Write write;
  write.set_key(FormatKey(key));
  std::array<wire::Group, kSeatKeys> seats;
  if (record != nullptr) {
    wire::Model rest = *record;
    for (wire::Group::Member& member : *rest.mutable_group()->mutable_members()) {
      seats.at(member.rank() / kRanksInKey).add_members()->Swap(&member);
    }
    rest.mutable_group()->clear_members();
    write.set_value(rest.SerializeAsString());
  }
  const std::string topic = GroupTopic(key);
  for (int index = 0; const wire::Group& wanted : seats) {
    const std::string seats_key = SeatsKey(topic, index++);
    const std::string value = wanted.SerializeAsString();
    const std::string* stored = FindValue(entries, seats_key);
    if (stored == nullptr ? value.empty() : *stored == value) continue;
    wire::Write::Extra& extra = *write.add_extras();
    extra.set_key(seats_key);
    if (!value.empty()) extra.set_value(value);
  }
  return write;
}

}  // namespace rdmad::catalog
