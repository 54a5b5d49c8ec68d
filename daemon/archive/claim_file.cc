#include "daemon/archive/claim_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "daemon/archive/folder.h"
#include "kernels/checksum.h"

namespace rdmad::archive {
namespace {

// Keeps the claim's file name within 255 bytes.
constexpr size_t kMaxNodeBytesInClaim = 180;

// The same for all processes that share a kernel, and so share its locks.
uint64_t ThisMachine() {
  static const uint64_t machine = [] {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    return boot.empty() ? 0 : absl::Uint128Low64(FingerprintOf(boot));
  }();
  return machine;
}

std::string ClaimName(const char* verb, const Claimant& self) {
  return absl::StrFormat("%s-%016x-%016x-%016x-%s", verb, self.catalog, self.process.incarnation(),
                         ThisMachine(),
                         Escape(self.process.node()).substr(0, kMaxNodeBytesInClaim));
}

// Prefers fstat, because network file systems revalidate a file when it is opened, but may answer a
// bare stat from their cache.
std::optional<absl::Time> TouchedAt(const disk::Path& path, const UniqueFd& opened) {
  struct stat info = {};
  const int result = opened.valid() ? fstat(opened.get(), &info) : stat(path.c_str(), &info);
  return result == 0 ? std::optional(absl::TimeFromTimespec(info.st_mtim)) : std::nullopt;
}

// False where the file system has no locks.
bool IsUnlocked(const UniqueFd& opened) {
  struct flock lock = {.l_type = F_WRLCK};
  return fcntl(opened.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

// Returns nothing if the file is not a claim. A dead daemon's claim is deleted, and also gives
// nothing.
std::optional<SeenClaim> ReadClaim(const disk::Path& path, absl::Time now) {
  const std::string name = path.filename();
  const std::vector<absl::string_view> words = absl::StrSplit(name, absl::MaxSplits('-', 4));
  SeenClaim seen = {.holds = words[0] == "hold"};
  uint64_t incarnation = 0;
  uint64_t machine = 0;
  if (words.size() != 5 || !absl::SimpleHexAtoi(words[1], &seen.claimant.catalog) ||
      !absl::SimpleHexAtoi(words[2], &incarnation) || !absl::SimpleHexAtoi(words[3], &machine)) {
    return std::nullopt;
  }
  seen.claimant.process.set_node(Unescape(words[4]));
  seen.claimant.process.set_incarnation(incarnation);

  const UniqueFd opened(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const std::optional<absl::Time> touched = TouchedAt(path, opened);
  // The file was renamed or deleted after the listing. The next listing will show which.
  if (!touched) return SeenClaim{seen.claimant, /*holds=*/false, now};
  seen.touched = *touched;
  const bool is_unlocked = machine != 0 && machine == ThisMachine() && IsUnlocked(opened);
  if (!is_unlocked && absl::AbsDuration(now - seen.touched) <= kClaimLifetime) return seen;
  unlink(path.c_str());
  return std::nullopt;
}

UniqueFd CreateLocked(const disk::Path& path) {
  constexpr mode_t kMode = 0666;
  disk::MakeFolders(path.parent_path()).IgnoreError();  // The open below fails too.
  // A file that stayed open for writing would keep the store from being remounted read-only.
  UniqueFd created(open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, kMode));
  struct flock lock = {.l_type = F_RDLCK};
  fcntl(created.get(), F_OFD_SETLK, &lock);
  return created;
}

}  // namespace

ClaimFile::~ClaimFile() { unlink(path_.c_str()); }

absl::Status ClaimFile::Hold(const Claimant& self) {
  const disk::Path held = path_.parent_path() / ClaimName("hold", self);
  if (held != path_) RDMAD_RETURN_IF_ERROR(disk::Rename(path_, held));
  path_ = held;
  const bool touched = utimensat(AT_FDCWD, path_.c_str(), nullptr, 0) == 0;
  return touched ? absl::OkStatus() : ErrnoError(errno, "renewing the claim on the store");
}

absl::StatusOr<ClaimResult> Claim(const disk::Path& cluster_folder, const Claimant& self,
                                  const std::function<bool(const Claimant&)>& is_ours) {
  const disk::Path folder = cluster_folder.parent_path() / ".claims" / cluster_folder.filename();
  const disk::Path asking = folder / ClaimName("ask", self);
  UniqueFd lock = CreateLocked(asking);
  const absl::Time now = TouchedAt(asking, lock).value_or(absl::Now());
  ClaimResult result;
  if (lock.valid()) result.file = std::make_shared<ClaimFile>(asking, std::move(lock));

  RDMAD_ASSIGN_OR_RETURN(const auto names, disk::ListNames(folder));
  for (const std::string& name : names) {
    const std::optional<SeenClaim> seen = ReadClaim(folder / name, now);
    if (!seen || seen->claimant.process.incarnation() == self.process.incarnation()) continue;
    if (!is_ours(seen->claimant)) {
      result.rivals.push_back(*seen);
    } else if (seen->holds) {
      result.rivals.clear();  // The rivals will find our cluster's claim too.
      break;
    }
  }
  if (!result.rivals.empty()) result.file.reset();
  if (result.file != nullptr) RDMAD_RETURN_IF_ERROR(result.file->Hold(self));
  return result;
}

}  // namespace rdmad::archive
