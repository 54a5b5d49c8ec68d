# The node, which wires the actors together, and what clients and peers may ask of it.
rdmad_layer(
  SOURCES listing.cc local_api.cc node.cc node_handle.cc peer_api.cc removal.cc timeline.cc
  USES actor archive base catalog fabric gpu memory metrics parts plan pull push rpc serve wire)
