# From layouts to plans, and the documents that carry layouts between nodes.
rdmad_layer(
  SOURCES
    adapters.cc arrangement.cc commit_checks.cc coverage.cc cuts.cc
    packing.cc documents.cc family.cc layout.cc layout_source.cc
    layout_text.cc manifest.cc match.cc mismatch.cc name_finder.cc needs.cc part_layout.cc piece.cc
    piece_list.cc plan.cc planner.cc remainder.cc replan.cc replicas.cc scales.cc scaling.cc
    tile_index.cc tiling.cc workspace.cc
  USES actor base catalog rpc wire
  DEPS rdmad_kernels)
