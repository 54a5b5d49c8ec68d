# Ports, links to peers, and whether peers can reach this node.
rdmad_layer(
  SOURCES
    crossings.cc device.cc fabric.cc gpu_examination.cc hardware_check.cc link.cc messages.cc
    pairing.cc peer_test.cc reachability.cc reports.cc route_sentence.cc testimony.cc trial.cc
  USES actor base catalog gpu metrics rpc wire)
