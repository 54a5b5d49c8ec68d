#include "daemon/fabric/route_sentence.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/text.h"

namespace rdmad::fabric {
namespace {

std::string PlainName(const std::string& transport) {
  if (transport == "verbs") return "RDMA";
  if (transport == "tcp") return "TCP";
  if (transport == "disk") return "the store";
  return transport;
}

std::string PlainCause(const StepDown& step) {
  const std::string node = step.culprit.empty() ? "one of the two nodes" : step.culprit;
  const std::string way = PlainName(step.transport);
  switch (step.problem) {
    using enum Problem;
    case kNoRdmaDevice:
      return node + " has no RDMA device";
    case kPeerLacksTransport:
      return absl::StrCat(node, " does not offer ", way);
    case kDeviceExcluded:
      return node + " is set to leave out its RDMA devices";
    case kVerbsLibraryMissing:
    case kProviderMissing:
    case kProviderAbiMismatch:
    case kRdmaCmMissing:
    case kLibfabricMissing:
    case kLibfabricProviderMissing:
      return node + " lacks a library for its RDMA device";
    case kUverbsMissing:
    case kDeviceNodeMissing:
    case kDeviceNodeDenied:
      return node + " cannot open its RDMA device";
    case kNoRcQueuePairs:
      return node + " has an RDMA device that needs libfabric";
    case kPortDown:
      return absl::StrCat("the RDMA port of ", node, " is down");
    case kNoAddress:
    case kGidOverrideInvalid:
    case kGidUnusable:
      return absl::StrCat("the RDMA port of ", node, " has no usable address");
    case kMemlockLow:
    case kMemlockTight:
      return node + " may not lock enough memory for RDMA";
    case kTooManyRegistrations:
    case kRegistrationFailed:
      return node + " cannot register memory for RDMA";
    case kLinkLayerMismatch:
      return "the two nodes have different kinds of RDMA port";
    case kNoArpReply:
    case kNoRoute:
    case kAddressFamilyMismatch:
    case kConnectionRejected:
    case kNoResponse:
    case kEfaUnreachable:
      return "the two nodes cannot reach each other over " + way;
    case kPartitionMissing:
      return absl::StrCat("the RDMA port of ", node, " is not in the partition");
    case kPartitionMismatch:
      return "the two nodes share no InfiniBand partition";
    case kCorruptData:
      return "bytes arrived damaged over " + way;
    case kDataPortUnreachable:
      return "the peer's TCP data port cannot be reached";
    case kWrongNode:
      return "another daemon answered over " + way;
    case kUnproved:
      return way + " has not passed a test transfer yet";
    case kStoreNotShared:
      return "the two nodes do not share a store";
    default:
      return absl::StrCat(way, " failed", step.culprit.empty() ? "" : " on " + step.culprit);
  }
}

// Whether the nodes are simply made or set up that way, so that nothing needs mending.
bool IsByDesign(const StepDown& step) {
  return step.problem == Problem::kNoRdmaDevice || step.problem == Problem::kPeerLacksTransport ||
         step.problem == Problem::kDeviceExcluded;
}

std::string CodeSuffix(Problem problem) { return absl::StrCat(" [", TextOf(problem).code, "]"); }

std::string DescribeWay(const RouteSummary& route) {
  const std::string peer =
      route.peer_node.empty() ? "another node" : "node " + Quote(route.peer_node);
  if (route.transport.empty()) return "No transport reaches " + peer;
  std::string way =
      absl::StrCat(route.peer_node.empty() ? "A peer like this node would use " : "Using ",
                   PlainName(route.transport));
  if (!route.details.empty()) absl::StrAppend(&way, " (", absl::StrJoin(route.details, ", "), ")");
  if (!route.left_out.empty()) absl::StrAppend(&way, " without ", ListSome(route.left_out));
  if (!route.warnings.empty()) absl::StrAppend(&way, ", below its full speed");
  for (const Problem warning : route.warnings) way += CodeSuffix(warning);
  return way;
}

std::string Advise(const RouteSummary& route) {
  if (!route.transport.empty() && std::ranges::all_of(route.step_downs, IsByDesign)) {
    return absl::StrCat(" To accept that, start rdmad with --transports ", route.transport, ".");
  }
  if (route.peer_node.empty()) return "";
  return absl::StrCat(" `rdmactl doctor --peer ", route.peer_node, "` shows the fix.");
}

}  // namespace

std::string RouteSentence(const RouteSummary& route) {
  if (route.step_downs.empty()) return Printable(DescribeWay(route) + ".");
  std::vector<std::string> causes;
  for (const StepDown& step : route.step_downs) {
    const std::string cause = PlainCause(step) + (IsByDesign(step) ? "" : CodeSuffix(step.problem));
    if (std::ranges::count(causes, cause) == 0) causes.push_back(cause);
  }
  return Printable(
      absl::StrCat(DescribeWay(route), ": ", absl::StrJoin(causes, ", and "), ".", Advise(route)));
}

}  // namespace rdmad::fabric
