# A trainer's push, up to its commit.
rdmad_layer(
  SOURCES
    committer.cc maxima_exchange.cc maxima_hub.cc maxima_pool.cc push.cc push_log.cc pushes.cc
    sealed_parts.cc succession.cc
  USES actor archive base catalog gpu memory metrics parts plan rpc wire)

# The simulations link their own versions of these, so each needs an object file to itself.
set_source_files_properties(push.cc succession.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
