# The holder's side of a transfer.
rdmad_layer(
  SOURCES order.cc part_digests.cc piece_server.cc relay_tree.cc
  USES actor catalog engine fabric gpu metrics parts plan wire)
