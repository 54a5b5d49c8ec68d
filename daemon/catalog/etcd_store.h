#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/catalog/dependencies.h"
#include "daemon/catalog/key_value_store.h"
#include "daemon/rpc/etcd_client.h"

namespace rdmad::catalog {

// The keys under `root` in etcd, for use by the catalog actor. `root` ends in a slash. Destroying
// the store ends its session, so that other nodes need not wait for that to expire.
std::unique_ptr<KeyValueStore> NewEtcdStore(const Dependencies& deps, rpc::EtcdClient& client,
                                            std::vector<HostPort> members, std::string root);

}  // namespace rdmad::catalog
