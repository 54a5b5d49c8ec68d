#pragma once

#include <functional>
#include <memory>

#include "common/listener.h"
#include "common/poller.h"
#include "transports/tcp/grant_table.h"
#include "transports/tcp/tls.h"

namespace rdmad::tcp {

// Gives a source to one of the port's pollers.
using Dispatch = std::function<void(std::shared_ptr<Poller::Source>)>;

// The holder's side of the data port. Accepts connections on `listener`, and serves the slices in
// `grants` on each. All connections use `tls`, or all are in clear if `tls` is null.
std::shared_ptr<Poller::Source> NewServer(std::shared_ptr<Listener> listener,
                                          std::shared_ptr<const GrantTable> grants,
                                          std::shared_ptr<Tls> tls, Dispatch dispatch);

}  // namespace rdmad::tcp
