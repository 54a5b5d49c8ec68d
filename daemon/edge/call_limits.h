#pragma once

#include <grpcpp/server_context.h>

#include <functional>
#include <string_view>
#include <type_traits>

#include "common/answered.h"
#include "daemon/actor/admission.h"
#include "daemon/actor/refusals.h"
#include "daemon/wire/peer.pb.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::edge {

// Admits the calls of one server. Calls that end existing work, or keep it alive, have a separate
// Admission, so that new work never keeps a caller from finishing old work (BOUNDED). Thread-safe.
class CallLimits {
 public:
  template <typename Request>
  absl::StatusOr<Admission::Ticket> Admit(const grpc::ServerContext& context,
                                          const Request& request, Refusals& refusals) {
    Admission& admission = IsFollowUp(request) ? follow_ups_ : new_work_;
    absl::StatusOr<Admission::Ticket> ticket =
        admission.Admit(CallerOf(context, request), request.ByteSizeLong());
    if (ticket.ok()) return ticket;
    constexpr bool kIsPeer = std::is_same_v<Request, wire::Request>;
    refusals.Count(kIsPeer ? Queue::kPeerCalls : Queue::kClientCalls);
    // Peers get UNAVAILABLE, which they retry. Clients would take that code to mean that the daemon
    // has gone.
    return kIsPeer ? absl::UnavailableError(ticket.status().message()) : ticket.status();
  }

 private:
  template <typename Request, typename... Listed>
  static constexpr bool kIsOneOf = (std::is_same_v<Request, Listed> || ...);

  template <typename Request>
  static bool IsFollowUp(const Request& /*request*/) {
    return kIsOneOf<Request, v1::WaitMaximaRequest, v1::EndPushRequest, v1::WaitCommitRequest,
                    v1::WaitStagedRequest, v1::ReleaseRequest, v1::LeaveRequest>;
  }

  static bool IsFollowUp(const wire::Request& request) {
    return request.has_watch() || request.has_lifeline() || request.has_write() ||
           request.has_follow() || request.save().release() || request.has_lease() ||
           (request.has_read() && !request.read().more());
  }

  // Clients that give neither a name nor a session count as one caller.
  template <typename Request>
  static uint64_t CallerOf(const grpc::ServerContext& context, const Request& request) {
    const auto& headers = context.client_metadata();
    if (const auto name = headers.find(kCallerHeader); name != headers.end()) {
      return std::hash<std::string_view>()({name->second.data(), name->second.size()});
    }
    if constexpr (requires { request.session(); }) return request.session();
    return 0;
  }

  static uint64_t CallerOf(const grpc::ServerContext& /*context*/, const wire::Request& request) {
    return std::hash<std::string_view>()(request.from().node());
  }

  Admission new_work_;
  Admission follow_ups_;
};

}  // namespace rdmad::edge
