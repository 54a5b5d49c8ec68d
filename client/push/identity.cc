#include "client/push/identity.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/tensors/local_shards.h"
#include "common/environment.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::push {
namespace {

constexpr size_t kMostWordBytes = 200;

std::string AsWord(absl::string_view text) { return Abbreviate(Printable(text), kMostWordBytes); }

// Returns "" if the user has no name, as in some containers.
std::string UserName() {
  passwd entry = {};
  passwd* found = nullptr;
  std::array<char, 4096> buffer = {};
  getpwuid_r(geteuid(), &entry, buffer.data(), buffer.size(), &found);
  return found == nullptr ? "" : AsWord(found->pw_name);
}

// Identifies a torchrun launch by its port and run ID. The ID alone is not enough, since it
// defaults to "none", and the restart count is no use, since it differs by node. Returns "" if the
// push has more ranks than the launch, and so spans several launches.
std::string DescribeLaunch(int world_size) {
  const std::string id = GetVariable("TORCHELASTIC_RUN_ID");
  int launched = 0;
  if (id.empty() || !absl::SimpleAtoi(GetVariable("WORLD_SIZE"), &launched) ||
      launched < world_size) {
    return "";
  }
  return AsWord(absl::StrCat(GetVariable("MASTER_PORT"), " ", id));
}

}  // namespace

absl::Status IdentifyJob(const PushOptions& options, v1::Trainer& trainer) {
  // Cached, because the look-up may query a directory server.
  static const auto* const user = new std::string(UserName());
  RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("job", options.job));
  trainer.set_user(*user);
  trainer.set_job(options.job);
  if (options.job.empty()) trainer.set_launch(DescribeLaunch(options.world_size));
  trainer.set_publisher(options.publication);
  return absl::OkStatus();
}

}  // namespace rdmad::push
