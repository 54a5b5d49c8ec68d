# What the cluster knows of its nodes, models and versions, and the rules for changing that.
rdmad_layer(
  SOURCES
    built_in_store.cc catalog.cc catalog_holdings.cc catalog_host.cc catalog_peers.cc
    catalog_sweep.cc consultation.cc etcd_store.cc follower.cc group_keys.cc group_record.cc keys.cc
    lives.cc mirror.cc model_record.cc removals.cc roster.cc strays.cc summary.cc tally.cc topics.cc
  USES actor base metrics rpc wire
  DEPS rdmad_etcd rdmad_transports)
