#pragma once

#include <memory>

#include "client/pull/destination.h"
#include "client/session/connection.h"

namespace rdmad::pull {

// What a reader asks for.
struct Wants {
  // A null `into` asks for every tensor.
  static absl::StatusOr<Wants> Check(std::shared_ptr<Destination> into, bool strict);

  // Sends a request that refers to the layout, and uploads the layout if the daemon lacks it.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Ask(session::Connection& daemon, Request request,
                               absl::Duration wait) const {
    request.set_session(daemon.session());
    request.set_gpu(into->set().home.uuid());
    into->set().home.TellOfGpu(request);
    return session::WithDocuments([&](bool again) -> absl::StatusOr<Response> {
      RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(),
                             daemon.Upload(layout->bytes, layout->fingerprint, again));
      return daemon.CallInterruptibly<Response>(request, wait);
    });
  }

  std::shared_ptr<Destination> into;
  std::shared_ptr<const Destination::Layout> layout;
};

}  // namespace rdmad::pull
