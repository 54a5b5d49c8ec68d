# The node's GPUs: finding them, how NICs reach them, and copying to and from them.
rdmad_layer(
  SOURCES gpus.cc ladder.cc movement.cc proximity.cc topology.cc
  USES actor base
  DEPS rdmad_transports PkgConfig::hwloc pugixml::pugixml)

# A simulation links its own version of this, so it needs an object file to itself.
set_source_files_properties(movement.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
