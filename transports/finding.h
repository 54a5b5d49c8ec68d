#pragma once

// What we tell users about their hardware and their routes (LOUD). Each kind of problem has a
// stable code, a consequence and a fix, and an entry in docs/troubleshooting.md.

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace rdmad {

enum class Problem : uint8_t {
  kUnexpected,
  // Finding devices.
  kNoRdmaDevice,
  kVerbsLibraryMissing,
  kUverbsMissing,
  kDeviceNodeMissing,
  kDeviceNodeDenied,
  kProviderMissing,
  kProviderAbiMismatch,
  kSysfsMissing,
  kDeviceExcluded,
  kNoRcQueuePairs,
  kUnknownVendor,
  kSoftwareDevice,
  kNoDmaBuf,
  // Opening a port.
  kPortDown,
  kNoAddress,
  kGidOverrideInvalid,
  kGidLinkLocal,
  kGidTableSparse,
  kPartitionMissing,
  kNcclSettingIgnored,
  kBond,
  kBondDegraded,
  kIwarp,
  kRdmaCmMissing,
  kSelfTestFailed,
  kUnproved,
  kDriverHung,
  kDeviceEvent,
  // Registering memory.
  kMemlockLow,
  kMemlockTight,
  kRegistrationSplit,
  kNicFull,
  kTooManyRegistrations,
  kRegistrationFailed,
  // libfabric.
  kEfa,
  kLibfabricMissing,
  kLibfabricProviderMissing,
  kLibfabricEnvironment,
  kLibfabricAborted,
  kLibfabricSlow,
  kReadsEmulated,
  kReadsUncounted,
  kEfaUnreachable,
  // Between two ports.
  kPeerLacksTransport,
  kLinkLayerMismatch,
  kNoArpReply,
  kNoRoute,
  kAddressFamilyMismatch,
  kGidUnusable,
  kPartitionMismatch,
  kConnectionRejected,
  kNoResponse,
  kMtuMismatch,
  kSlowPort,
  kStoragePort,
  kCorruptData,
  kDataPortUnreachable,
  kTlsFailed,
  kCannotEncrypt,
  // Between two nodes.
  kWrongNode,
  kAddressUnreachable,
  kPeerUnreachable,
  // The store.
  kStoreUnwritable,
  kStoreFull,
  kStoreNotShared,
  kStoreDamaged,
  kStoreTooNew,
  kStoreTaken,
  // GPUs.
  kGpuUnavailable,
  kGpuExclusive,
  kGpuFull,
  kGpuFailed,
  kGpuUnpinned,
  kGpuFar,
  kPeermem,
  kGpuDirectUnavailable,
  kGpuDirectBroken,
  kGpuDirectCorrupt,
};

enum class Severity : uint8_t { kNote, kWarning, kError };

struct ProblemText {
  Problem problem;
  const char* code;
  Severity severity;
  const char* consequence;
  const char* fix;
};

const ProblemText& TextOf(Problem problem);

// Returns kUnexpected for a code that this release does not know, as a newer peer may send.
Problem ProblemWithCode(absl::string_view code);

// Tags `error` with `problem`, unless it already has a tag, which is then the more exact cause. The
// tag survives WithContext. OK stays OK.
absl::Status Diagnose(Problem problem, absl::Status error);

// One occurrence of a problem.
struct Finding {
  Problem problem = Problem::kUnexpected;
  std::string message;  // What was seen, with the raw error text.

  static Finding Of(const absl::Status& error);
  absl::Status ToError() const;

  // "MESSAGE. FIX [code]", for errors and logs.
  std::string ToString() const;

  bool operator==(const Finding&) const = default;
};

// Returns whether a port that failed to open with `problem` may just be waiting for its link to
// come up, or for the address and partition that follow the link.
inline bool AwaitsLink(Problem problem) {
  return problem == Problem::kPortDown || problem == Problem::kNoAddress ||
         problem == Problem::kGidOverrideInvalid || problem == Problem::kPartitionMissing;
}

// Returns whether a reason for staging in host memory is normal rather than a fault: the GPU is
// full, or has no NIC near it.
inline bool IsPlanned(const Finding& why) {
  return why.problem == Problem::kGpuFull || why.problem == Problem::kGpuFar;
}

// Updates `kept` so that it holds the first fault seen or, with no fault, the first planned reason.
inline void NoteReason(std::optional<Finding>& kept, const std::optional<Finding>& why) {
  if (why && (!kept || (IsPlanned(*kept) && !IsPlanned(*why)))) kept = why;
}

// Returns the finding for a failure to open a GPU, or to allocate on it.
Finding ExplainGpuRefusal(const absl::Status& error);

}  // namespace rdmad
