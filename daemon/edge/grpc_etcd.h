#pragma once

#include <memory>

#include "daemon/edge/tls_folder.h"
#include "daemon/rpc/etcd_client.h"

namespace rdmad::edge {

// `tls` is null for plain text, or else must outlive the client.
std::unique_ptr<rpc::EtcdClient> NewGrpcEtcdClient(const TlsFolder* tls);

}  // namespace rdmad::edge
