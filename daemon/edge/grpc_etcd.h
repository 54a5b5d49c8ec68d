#pragma once

#include <memory>

#include "daemon/edge/tls_folder.h"
#include "daemon/network/etcd_client.h"

namespace rdmad {

// `tls` is null for plain text, or else must outlive the client.
std::unique_ptr<EtcdClient> NewGrpcEtcdClient(const TlsFolder* tls);

}  // namespace rdmad
